"""`volery bench search`."""
