"""`volery batch`: a file of requests, sent in order of prefix, to a file of results. Internal."""
