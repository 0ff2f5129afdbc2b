"""What a checkpoint's sentence-transformers files say about its use."""

import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volery.common.hub import inner_path
from volery.common.strictness import unsupported_options
from volery.common.userfiles import read_json, read_json_value
from volery.protos.api.errors import SetupError

_MODEL_FILE, _INPUT_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_APPLIED_MODULES = "Transformer", "Pooling", "Normalize", "LogitScore", "Dropout"
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    "truncate_dim": (),
    "do_lower_case": (False,),
    "config_args": (),
    "config_kwargs": (),
    "query_expansion": (),
}


@dataclass(frozen=True, kw_only=True)
class SentenceModel:
    """A checkpoint with none of these files has the defaults."""

    cross_encoder: bool
    pooling: str | None  # as sentence-transformers names it; several modes are joined by +
    pools_prompt: bool
    normalizes: bool
    label_ids: list[int]  # of the token for a match, and perhaps of that for none
    activation: str | None  # the path of a class in torch
    prompt: str  # that goes with every input
    max_tokens: int | None
    uses_template: bool
    template_variables: dict[str, Any]
    unsupported: list[str]


def read_sentence_model(folder: Path) -> SentenceModel:
    model, inputs = _Settings(folder / _MODEL_FILE), _Settings(folder / _INPUT_FILE)
    modules, unsupported = {}, []
    for kind, path in _modules(folder / "modules.json"):
        name = kind.rpartition(".")[2]
        if kind.startswith("sentence_transformers.") and name in _APPLIED_MODULES:
            modules[name] = folder / path / "config.json"
        else:
            unsupported.append(f"modules.json has a {name} module ({kind}), which is not applied")
    unsupported += unsupported_options(_MODEL_FILE, model.values, _NEUTRAL)
    unsupported += unsupported_options(_INPUT_FILE, inputs.values, _NEUTRAL)

    pooling = _Settings(modules["Pooling"], required=True) if "Pooling" in modules else None
    default_prompt = model.get(str, "default_prompt_name")
    return SentenceModel(
        cross_encoder="LogitScore" in modules or model.get(str, "model_type") == "CrossEncoder",
        pooling=_pooling_mode(pooling.values) if pooling else None,
        pools_prompt=not pooling or pooling.get(bool, "include_prompt") is not False,
        normalizes=not modules or "Normalize" in modules,
        label_ids=_label_ids(modules["LogitScore"]) if "LogitScore" in modules else [],
        activation=model.get(str, "activation_fn"),
        prompt=(default_prompt and model.get(str, "prompts", default_prompt)) or "",
        max_tokens=inputs.get(int, "max_seq_length"),
        uses_template=inputs.get(dict, "modality_config", "message") is not None,
        template_variables=inputs.get(dict, "processing_kwargs", "chat_template") or {},
        unsupported=unsupported,
    )


class _Settings:
    def __init__(self, file: Path, required: bool = False) -> None:
        self._file = file
        self.values = read_json(file) if required or file.exists() else {}

    def get(self, kind: type, *path: str) -> Any:
        """None if a key on the path is absent or null."""
        value: Any = self.values
        for depth, key in enumerate(path, 1):
            if (value := value.get(key)) is None:
                break
            wanted = kind if depth == len(path) else dict
            if type(value) is not wanted or (isinstance(value, int) and value < 0):
                noun = {str: "text", int: "a count", bool: "true or false", dict: "an object"}
                raise SetupError(
                    f"{self._file}: {'.'.join(path[:depth])} must be {noun[wanted]}, "
                    f"not {reprlib.repr(value)}"
                )
        return value


def _modules(file: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    match read_json_value(file) if file.exists() else []:
        case list(modules) if all(isinstance(x, dict) and "type" in x for x in modules):
            return [(str(x["type"]), inner_path(x.get("path"), f"{file}: path")) for x in modules]
    raise SetupError(f"{file} is not a list of sentence-transformers modules")


def _pooling_mode(values: dict[str, Any]) -> str:
    """Older files have a flag for each mode."""
    flags = [key for key, on in values.items() if key.startswith("pooling_mode_") and on]
    modes = values.get("pooling_mode") or [x.removeprefix("pooling_mode_") for x in flags] or "mean"
    return "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)


def _label_ids(file: Path) -> list[int]:
    settings = _Settings(file, required=True)
    true, false = settings.get(int, "true_token_id"), settings.get(int, "false_token_id")
    if true is None:
        raise SetupError(f"{file} has no true_token_id")
    return [true] if false is None else [true, false]
