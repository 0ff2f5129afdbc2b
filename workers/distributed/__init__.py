"""Tensor parallelism. Internal."""
