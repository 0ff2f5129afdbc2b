"""Finds a model's files, so that router and workers read the same ones.

A model is named by its folder, by its hub name, or by `NAME@REVISION`.
"""

import glob
import reprlib
from functools import partial
from pathlib import Path, PurePath

from volery.common.userfiles import read_json, read_json_value
from volery.protos.api.errors import SetupError, first_line

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the demo and the benchmarks

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SAFETENSORS_ONLY = (
    "Volery reads safetensors weights only. Load the model and save it again with transformers or "
    "sentence-transformers, or name a revision that has them, as in NAME@refs/pr/1"
)
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


def find_model(model: str, *, weights: bool = True) -> Path:
    """The folder of a local or hub model. A model that is cached whole needs no network."""
    if is_folder(model):
        return Path(model).expanduser().resolve()
    if not model or model.startswith(("/", ".", "~")) or Path(model).exists():
        raise SetupError(f"model {model!r} is not a folder")
    revision, fetch = model.partition("@")[2], partial(_fetch, model)
    try:
        folder = fetch(revision, _SMALL_FILES, cached=True)
        whole = (folder / "config.json").exists() and (folder / "tokenizer_config.json").exists()
    except SetupError:
        whole = False
    if not whole:
        folder = fetch(revision, _SMALL_FILES)
    if weights and not all((folder / x).exists() for x in _large_names(folder)):
        # The folder's name is its commit. A branch may have moved since the other files came.
        fetch(folder.name, _SMALL_FILES)  # another program may have cached only some
        fetch(folder.name, [glob.escape(x) for x in _large_names(folder)])
    return folder


def find_adapter(source: str) -> tuple[Path, str]:
    """The folder of a local or hub adapter, and a name for it as from `pin_model`."""
    names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    if is_folder(source):
        pinned = str(folder := Path(source).expanduser().resolve())
    elif not source or source.startswith(("/", ".", "~")):
        raise SetupError(f"adapter {source[:200]!r} is not a folder")
    else:
        name, _, revision = source.partition("@")
        pinned = f"{name}@{(folder := _fetch(source, revision, names)).name}"
    try:
        missing = [x for x in names if not (folder / x).is_file()]
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}") from error
    if missing:
        raise SetupError(
            f"{folder} has no {missing[0]}; save the adapter with PEFT, as safetensors"
        )
    return folder, pinned


def _fetch(model: str, revision: str, patterns: list[str], cached: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    try:
        found = snapshot_download(
            model.partition("@")[0],
            revision=revision or None,
            allow_patterns=patterns,
            local_files_only=cached,
        )
    except Exception as error:  # the hub's client raises many unrelated types
        raise SetupError(
            f"model {model!r} is neither a folder nor a model that the Hugging Face hub will "
            "send; check the name, the revision, the network and HF_TOKEN "
            f"({first_line(error)})"
        ) from error
    return Path(found)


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
            raise SetupError(f"{folder} has no {name}; {_SAFETENSORS_ONLY}")
    return [folder / name for name in names]


def module_weights(folder: Path, module: str) -> Path:
    """The file of a sentence-transformers module that has weights of its own."""
    if not (file := folder / module / _WEIGHTS).is_file():
        raise SetupError(f"{file.parent} has no {_WEIGHTS}; {_SAFETENSORS_ONLY}")
    return file


def sentence_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each of a checkpoint's sentence-transformers modules."""
    match read_json_value(file) if (file := folder / "modules.json").exists() else []:
        case list(modules) if all(isinstance(x, dict) and "type" in x for x in modules):
            return [(str(x["type"]), inner_path(x.get("path"), f"{file}: path")) for x in modules]
    raise SetupError(f"{file} is not a list of sentence-transformers modules")


def _large_names(folder: Path) -> list[str]:
    own = (path for kind, path in sentence_modules(folder) if kind.endswith(("Dense", "LayerNorm")))
    return [*_weight_names(folder), *(f"{path}/{_WEIGHTS}" for path in own)]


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
