"""Finds a model's files, so that router and workers read the same tokenizer. Internal."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from volery.protos.errors import SetupError, first_line
from volery.protos.userfiles import read_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


def find_model(model: str, *, weights: bool = True) -> Path:
    """The folder of a local or hub model. A model that is cached whole needs no network."""
    local = Path(model).expanduser()
    if local.is_dir():
        return local.resolve()
    if not model or model.startswith(("/", ".", "~")) or local.exists():
        raise SetupError(f"model {model!r} is not a folder")

    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + (["model*.safetensors"] if weights else [])
    try:
        folder = Path(snapshot_download(model, allow_patterns=patterns, local_files_only=True))
        if weights:
            weight_files(folder)
        if (folder / "config.json").exists() and (folder / "tokenizer_config.json").exists():
            return folder
    except (OSError, ValueError, SetupError):
        pass  # not cached, or only in part
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises many unrelated types
        raise SetupError(
            f"model {model!r} is neither a folder nor a model that the Hugging Face hub will send; "
            f"check the name, the network and HF_TOKEN ({first_line(error)})"
        ) from error


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, sharded or not."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    for name in names:
        if not (folder / name).is_file():
            raise SetupError(f"{folder} has no {name}; Volery reads safetensors weights only")
    return [folder / name for name in names]


def read_json(file: Path) -> dict[str, Any]:
    """A JSON object from a file, in any encoding that an editor may have saved it in."""
    try:
        content = json.loads(read_bytes(file))
    except ValueError as error:
        raise SetupError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{file} does not hold a JSON object")
    return content


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerFast":
    from transformers import AutoTokenizer

    if not any((folder / x).exists() for x in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise SetupError(f"{folder} has no tokenizer.json")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise SetupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    return tokenizer
