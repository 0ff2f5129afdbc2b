"""OpenAI's /v1/responses, as a translation of chat."""
