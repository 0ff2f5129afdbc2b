"""From text to tokens and back: tokenizers, chat templates, tool calls and reasoning."""
