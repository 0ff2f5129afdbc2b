"""The HTTP API: OpenAI's, Anthropic's, and the routes that other servers add to those.

app.py gathers the routes, and bodies.py has what their bodies share. generation/, responses/,
anthropic/ and pipelines/ write the answers, which answers.py sends.
"""
