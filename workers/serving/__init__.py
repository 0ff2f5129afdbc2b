"""Puts an engine and pipelines on a cluster. Internal."""
