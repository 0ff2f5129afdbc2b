"""Takes requests, prepares their prompts, places them and relays the output. Internal."""
