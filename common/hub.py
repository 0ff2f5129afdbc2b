"""Finds a model's files, so that router and workers read the same ones. Internal.

A model is named by its folder, by its hub name, or by `NAME@REVISION`.
"""

import glob
import json
import logging
import reprlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from volery.common.userfiles import read_json, read_text
from volery.protos.api.errors import SetupError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# What the families' tokenizer classes assume where a checkpoint does not say.
_USUAL_TOKENS = {"bos_token": ["<s>"], "eos_token": ["</s>", "<|endoftext|>"]}


def find_model(model: str, *, weights: bool = True) -> Path:
    """The folder of a local or hub model. A model that is cached whole needs no network."""
    if is_folder(model):
        return Path(model).expanduser().resolve()
    if not model or model.startswith(("/", ".", "~")) or Path(model).exists():
        raise SetupError(f"model {model!r} is not a folder")

    from huggingface_hub import snapshot_download

    name, _, revision = model.partition("@")

    def fetch(revision: str | None, patterns: list[str], cached: bool = False) -> Path:
        try:
            found = snapshot_download(
                name, revision=revision, allow_patterns=patterns, local_files_only=cached
            )
        except Exception as error:  # the hub's client raises many unrelated types
            raise SetupError(
                f"model {model!r} is neither a folder nor a model that the Hugging Face hub will "
                "send; check the name, the revision, the network and HF_TOKEN "
                f"({first_line(error)})"
            ) from error
        return Path(found)

    try:
        folder = fetch(revision or None, _SMALL_FILES, cached=True)
        whole = (folder / "config.json").exists() and (folder / "tokenizer_config.json").exists()
    except SetupError:
        whole = False
    if not whole:
        folder = fetch(revision or None, _SMALL_FILES)
    if weights and not all((folder / x).exists() for x in _weight_names(folder)):
        # The folder's name is its commit. A branch may have moved since the other files came.
        fetch(folder.name, _SMALL_FILES)  # another program may have cached only some
        fetch(folder.name, [glob.escape(x) for x in _weight_names(folder)])
    return folder


def is_folder(model: str) -> bool:
    try:
        return Path(model).expanduser().is_dir()
    except (OSError, RuntimeError) as error:  # too long a name, or the home of an unknown user
        raise SetupError(f"model {model[:200]!r} is not a folder: {first_line(error)}") from error


def pin_model(model: str) -> str:
    """A name for the files that `model` has now, which means the same later and on other nodes."""
    folder = find_model(model, weights=False)
    return str(folder) if is_folder(model) else f"{model.partition('@')[0]}@{folder.name}"


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, sharded or not."""
    names = _weight_names(folder)
    for name in names:
        if not (folder / name).is_file():
            raise SetupError(f"{folder} has no {name}; Volery reads safetensors weights only")
    return [folder / name for name in names]


def _weight_names(folder: Path) -> list[str]:
    """The files that transformers would choose."""
    config = folder / "config.json"
    usual = _INDEX if (folder / _INDEX).exists() and not (folder / _WEIGHTS).exists() else _WEIGHTS
    stated = read_json(config).get("transformers_weights") or usual
    if not (name := inner_path(stated, f"{config}: transformers_weights")).endswith(".index.json"):
        return [name]
    shards = read_json(folder / name).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise SetupError(f"{folder / name}: weight_map must give each tensor's file")
    return sorted({inner_path(x, f"{folder / name}: weight_map") for x in shards.values()})


def inner_path(value: object, where: str) -> str:
    """A path that one of a checkpoint's files gives for another."""
    if isinstance(value, str) and value.isprintable() and len(value.encode()) <= 255:
        path = PurePath(value)
        if not path.is_absolute() and ".." not in path.parts:
            return value
    raise SetupError(f"{where} must be a path in the model's folder, not {reprlib.repr(value)}")


def unsupported_options(
    file: str, values: Mapping[str, Any], neutral: Mapping[str, tuple[object, ...]]
) -> list[str]:
    """`neutral` has the options that Volery does not apply, each with the values that change
    nothing. Null and an empty list or block never do."""
    return [
        f"{file} has {key} {_brief(value)}, which is not supported"
        for key, value in values.items()
        if key in neutral and value not in (None, [], {}, *neutral[key])
    ]


def _brief(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:80]}..."


def refuse_unless(allowed: bool, problems: Iterable[str]) -> None:
    """For what would make a model's answers differ from those that its authors get."""
    if (found := list(problems)) and not allowed:
        more = f"; and {len(found) - 4} more" * (len(found) > 4)
        raise SetupError(
            f"{'; '.join(found[:4])}{more}. --allow-unsupported serves the model regardless, "
            "and its answers may then be wrong"
        )
    for problem in found:
        logger.warning("ANSWERS MAY BE WRONG, as allow_unsupported is set: %s", problem)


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
    template = tokenizer.chat_template or ""
    texts = template.values() if isinstance(template, dict) else [template]
    if not all(isinstance(text, str) for text in texts):
        raise SetupError(f"{folder / 'tokenizer_config.json'}: chat_template must be text")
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
