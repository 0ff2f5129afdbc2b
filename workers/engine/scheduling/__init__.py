"""Chooses each step's work. It has no tensors and no clock of its own."""
