"""Runs workloads on Volery, and times them."""
