"""One package for each `volery bench` command. Its flags.py loads no torch."""
