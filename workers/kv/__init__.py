"""The KV cache: its tensors, and who holds which of its blocks. Internal."""
