"""Loads a checkpoint's tokenizer."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volery.common.userfiles import read_json, read_text
from volery.protos.api.errors import SetupError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"

_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"

# What the families' tokenizer classes assume where a checkpoint does not say.
_USUAL_TOKENS = {"bos_token": ["<s>"], "eos_token": ["</s>", "<|endoftext|>"]}


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    """With a tokenizer.json, the ids are that file's, whatever class the checkpoint names."""
    if not any((folder / x).exists() for x in _VOCABULARIES):
        raise SetupError(f"{folder} has no tokenizer.json")
    try:
        if (folder / "tokenizer.json").exists():
            tokenizer = _from_tokenizer_json(folder)
        else:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(
            f"cannot load the tokenizer in {folder}; check tokenizer.json and "
            f"tokenizer_config.json ({first_line(error)})"
        ) from error
    if not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(file).get("chat_template")  # a multimodal model's
    template = tokenizer.chat_template or ""
    texts = template.values() if isinstance(template, dict) else [template]
    if not all(isinstance(text, str) for text in texts):
        raise SetupError(f"the chat_template in {folder} must be text")
    return tokenizer


def _from_tokenizer_json(folder: Path) -> Any:
    """A family's own class would keep the vocabulary and replace the rules for splitting text.

    transformers fails on a byte order mark, or puts it into prompts, so it is given clean copies.
    """
    from transformers import PreTrainedTokenizerFast

    settings = {x: read_json(folder / x) for x in _TOKENIZER_SETTINGS if (folder / x).exists()}
    templates = [*folder.glob("chat_template.jinja"), *folder.glob("*_chat_templates/*.jinja")]
    with tempfile.TemporaryDirectory(prefix="volery-tokenizer-") as name:
        clean = Path(name)
        for file, values in settings.items():
            (clean / file).write_text(json.dumps(values))
        for path in [folder / "tokenizer.json", *templates]:
            (copy := clean / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            copy.write_text(read_text(path), "utf-8")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(clean)
    for role, usual in _USUAL_TOKENS.items():
        if not any(role in values for values in settings.values()):
            added = tokenizer.get_added_vocab()
            setattr(tokenizer, role, next((x for x in usual if x in added), None))
    return tokenizer
