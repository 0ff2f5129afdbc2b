"""Benchmarks. Their commands and JSON are public; these modules are internal."""
