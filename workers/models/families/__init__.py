"""One file for each model family. registry.py finds them."""
