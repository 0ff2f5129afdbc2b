"""Reads a checkpoint of any family, and runs its decoder. Internal."""
