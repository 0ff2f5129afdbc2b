"""Takes requests, prepares their prompts, places them on workers and relays the output. Internal."""
