"""What router and workers both use. Internal."""
