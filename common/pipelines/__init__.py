"""Reads pipeline files and catalogues, and writes the built-in pipelines."""
