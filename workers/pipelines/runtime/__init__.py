"""Tensor programs: how they are written down, compiled and run."""
