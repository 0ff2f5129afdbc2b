"""`volery bench batch`."""
