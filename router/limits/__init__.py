"""Bounds what one client can cost the router."""
