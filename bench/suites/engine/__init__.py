"""`volery bench engine`."""
