"""The kernels in Triton. Internal."""
