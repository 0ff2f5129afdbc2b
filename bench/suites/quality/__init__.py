"""`volery bench quality`."""
