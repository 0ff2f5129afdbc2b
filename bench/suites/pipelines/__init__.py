"""`volery bench pipelines`."""
