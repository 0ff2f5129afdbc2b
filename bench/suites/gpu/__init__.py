"""`volery bench gpu`."""
