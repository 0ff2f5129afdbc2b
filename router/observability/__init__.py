"""Status, metrics, traces and the request log."""
