"""The volery.v1 services."""
