"""`volery bench placement`."""
