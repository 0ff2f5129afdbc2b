"""`volery bench restart`."""
