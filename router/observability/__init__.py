"""Status, metrics and the request log."""
