"""`volery bench feather`."""
