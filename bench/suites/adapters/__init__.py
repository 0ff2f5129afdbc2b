"""`volery bench adapters`."""
