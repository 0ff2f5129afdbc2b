"""<think>reasoning</think>, as Qwen and DeepSeek write it."""

from volery.common.text.formats.parts.blocks import Block

THINK = Block("think", "<think>", "</think>")
