"""The OpenAI-compatible HTTP API.

app.py has the routes, and bodies.py what they take. completions.py, chat.py and pipelines.py write
the answers, which answers.py sends.
"""
