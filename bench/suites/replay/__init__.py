"""`volery bench replay`."""
