"""Without this file, Pyright takes the other `volery` for the whole package."""
