"""Continuous batching over a paged KV cache. Internal: `volery.workers` has the public names."""
