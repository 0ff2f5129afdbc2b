"""Speculative decoding: guesses at a choice's next tokens, which one step checks together."""
