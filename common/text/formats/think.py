"""<think>reasoning</think>, as Qwen and DeepSeek write it."""

from volery.common.text.formats.blocks import Block

THINK = Block("think", "<think>", "</think>")
