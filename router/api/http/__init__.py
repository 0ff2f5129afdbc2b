"""The OpenAI-compatible HTTP front: a thin translation onto the router.

app.py has the routes, and bodies.py what they take. completions.py, chat.py and pipelines.py write
the answers, which transport.py sends.
"""
