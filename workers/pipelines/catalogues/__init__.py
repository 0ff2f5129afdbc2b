"""Catalogues as a worker holds them. None ever changes: a new version is a new object."""
