"""`volery bench speculation`."""
