"""The requests, traces and random models that benchmarks use."""
