"""Anthropic's /v1/messages, as a translation of chat."""
