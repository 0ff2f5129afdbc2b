"""`volery bench chaos`."""
