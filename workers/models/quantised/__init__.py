"""Reads checkpoints that are published quantised."""
