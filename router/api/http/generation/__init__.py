"""Generation over HTTP. Each API's body becomes prompts and parameters, and a Writer answers it.

OpenAI's completions and chat answer with choices. The other APIs answer with blocks.
"""
