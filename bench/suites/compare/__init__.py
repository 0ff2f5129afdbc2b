"""`volery bench compare`."""
