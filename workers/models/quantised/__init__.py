"""Quantised weights: as checkpoints publish them, and made at load."""
