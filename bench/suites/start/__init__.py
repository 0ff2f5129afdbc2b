"""`volery bench start`."""
