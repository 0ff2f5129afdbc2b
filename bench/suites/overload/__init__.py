"""`volery bench overload`."""
