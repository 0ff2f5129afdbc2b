"""Edits a saved checkpoint, as the tools and the people that publish models do."""

import json

from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

from support.models import byte_tokenizer

PAIR_TEMPLATE = (
    '{% set task = messages | selectattr("role", "eq", "system") | map(attribute="content") '
    '| first | default("Is it {relevant}?") %}<|turn|>{{ task }}\n'
    'Q: {{ (messages | selectattr("role", "eq", "query") | first).content }}\n'
    'D: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|turn|>'
)


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value))


def edit_json(file, **changes):
    write_json(file, json.loads(file.read_text()) | changes)


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in change(load_file(file)).items()}
    save_file(tensors, file, {"format": "pt"})


def write_modules(folder, **modules):
    """sentence-transformers' modules after the model itself, each with its settings."""
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, (kind, settings) in enumerate(modules.items(), 1):
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": f"{number}_{kind}"})
        write_json(folder / f"{number}_{kind}" / "config.json", settings)
    write_json(folder / "modules.json", listed)


def add_qwen_tokens(folder):
    """The tiny models have spare rows for them."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(x, special=True) for x in ("<|im_start|>", "<|im_end|>")])
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return tokenizer
