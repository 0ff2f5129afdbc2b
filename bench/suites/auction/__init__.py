"""`volery bench auction`."""
