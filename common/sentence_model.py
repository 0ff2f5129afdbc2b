"""What a checkpoint's sentence-transformers files say about its use."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from volery.common.heads import ACTIVATIONS, HeadStep
from volery.common.hub import sentence_modules
from volery.common.strictness import unsupported_options
from volery.common.userfiles import read_json
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.schema import Pooling

MAX_TOKENS = 8192  # unless a pipeline's file asks for more

_MODEL_FILE, _INPUT_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_APPLIED_MODULES = {"Transformer", "Pooling", "LogitScore", "Dropout"}
_APPLIED_MODULES |= {"Dense", "LayerNorm", "Normalize"}  # these follow the pooling
_POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(["cls", "cls_token"], "cls"),
    **dict.fromkeys(["mean", "mean_tokens"], "mean"),
    "lasttoken": "last",
}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "model_type": ("SentenceTransformer", "CrossEncoder"),
    "config_args": (),
    "config_kwargs": (),
    "query_expansion": (),
}
_DENSE_NEUTRAL: dict[str, tuple[object, ...]] = {
    "use_residual": (False,),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "scores"),
}


@dataclass(frozen=True, kw_only=True)
class SentenceModel:
    """A checkpoint with none of these files has the defaults."""

    has_modules: bool = False
    cross_encoder: bool = False
    pooling_mode: str | None = None  # as sentence-transformers names it; several are joined by +
    pools_prompt: bool = True
    steps: tuple[HeadStep, ...] = ()  # after the pooling, and before any last normalising
    normalizes: bool = False
    dimensions: int | None = None  # that are kept
    label_ids: Sequence[int] = ()  # of the token for a match, and perhaps of that for none
    activation: str | None = None  # the path of a class in torch
    prompt: str = ""  # that goes with an input for which none is chosen
    prompts: Mapping[str, str] = field(default_factory=dict)  # to choose from
    max_tokens: int | None = None
    lowercases: bool = False
    uses_template: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    unsupported: Sequence[str] = ()

    def token_limit(self, context: int) -> int:
        """The most tokens of an input that a model with this context is meant for."""
        return min(context, self.max_tokens or context, MAX_TOKENS)

    @property
    def pooling(self) -> Pooling | None:
        """Raises SetupError for a mode that Volery lacks."""
        if self.pooling_mode and self.pooling_mode not in _POOLINGS:
            raise SetupError(
                f"the model pools by {self.pooling_mode}; Volery has cls, mean and lasttoken"
            )
        return _POOLINGS.get(self.pooling_mode or "")


def read_sentence_model(folder: Path) -> SentenceModel:
    model, inputs = _Settings(folder / _MODEL_FILE), _Settings(folder / _INPUT_FILE)
    modules: dict[str, Path] = {}
    steps: list[HeadStep] = []
    unsupported: list[str] = []
    for kind, path in sentence_modules(folder):
        name = kind.rpartition(".")[2]
        in_place = "Pooling" in modules or name not in ("Dense", "LayerNorm")
        if kind.startswith("sentence_transformers.") and name in _APPLIED_MODULES and in_place:
            modules[name] = folder / path / "config.json"
            steps += _steps(name, folder, path, unsupported)
        else:
            unsupported.append(f"modules.json has a {name} module ({kind}), which is not applied")
    unsupported += unsupported_options(_MODEL_FILE, model.values, _NEUTRAL)
    unsupported += unsupported_options(_INPUT_FILE, inputs.values, _NEUTRAL)

    pooling = _Settings(modules["Pooling"], required=True) if "Pooling" in modules else None
    prompts = {x: model.get(str, "prompts", x) or "" for x in model.get(dict, "prompts") or {}}
    normalizes = bool(steps) and steps[-1].kind == "normalize"
    return SentenceModel(
        has_modules=bool(modules),
        cross_encoder="LogitScore" in modules or model.get(str, "model_type") == "CrossEncoder",
        pooling_mode=_pooling_mode(pooling.values) if pooling else None,
        pools_prompt=not pooling or pooling.get(bool, "include_prompt") is not False,
        steps=tuple(steps[:-1] if normalizes else steps),
        normalizes=normalizes,
        dimensions=model.get(int, "truncate_dim"),
        label_ids=_label_ids(modules["LogitScore"]) if "LogitScore" in modules else [],
        activation=model.get(str, "activation_fn"),
        prompt=prompts.get(model.get(str, "default_prompt_name"), ""),
        prompts=prompts,
        max_tokens=inputs.get(int, "max_seq_length"),
        lowercases=bool(inputs.get(bool, "do_lower_case")),
        uses_template=inputs.get(dict, "modality_config", "message") is not None,
        template_variables=inputs.get(dict, "processing_kwargs", "chat_template") or {},
        unsupported=unsupported,
    )


def _steps(module: str, folder: Path, path: str, unsupported: list[str]) -> list[HeadStep]:
    if module == "Normalize":
        return [HeadStep("normalize")]
    if module == "LayerNorm":
        return [HeadStep("layer_norm", "norm", bias=True, eps=1e-5, folder=path)]
    if module != "Dense":
        return []
    dense, file = _Settings(folder / path / "config.json", required=True), f"{path}/config.json"
    unsupported += unsupported_options(file, dense.values, _DENSE_NEUTRAL)
    if not (width := dense.get(int, "out_features")):
        raise SetupError(f"{folder / file} has no out_features")
    linear = HeadStep("linear", "linear", width, dense.get(bool, "bias") is not False, folder=path)
    named = dense.get(str, "activation_function") or "torch.nn.Tanh"
    if (activation := named.rpartition(".")[2].lower()) in ACTIVATIONS:
        return [linear, HeadStep(activation)]
    if activation != "identity":
        unsupported.append(f"{file} has activation_function {named[:80]}, which is not supported")
    return [linear]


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
