"""`volery bench router`."""
