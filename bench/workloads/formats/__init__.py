"""Readers for the forms in which traces are published."""
