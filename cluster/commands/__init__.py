"""The subcommands. Each module has `register`, and imports torch and Ray only when it runs."""
