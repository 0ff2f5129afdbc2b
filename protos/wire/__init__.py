"""What passes between a router and a worker. Internal."""
