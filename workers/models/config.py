"""Reads a checkpoint's configuration, and refuses what the layers do not compute."""

import contextlib
import copy
import math
import re
import reprlib
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, cast

import torch
from torch import Tensor
from transformers import AutoConfig

from volery.common.heads import HeadSpec
from volery.common.strictness import refuse_unless, unsupported_options
from volery.common.userfiles import read_json
from volery.kernels.checks import KernelShape
from volery.protos.api.errors import SetupError, first_line
from volery.workers.models import keys
from volery.workers.models.family import Family, layer_types_of
from volery.workers.models.layers.rope import read_rope, rope_table, usual_positions
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec
from volery.workers.models.paging import PagePlan, plan_pages
from volery.workers.models.quantised.scheme import Scheme, read_scheme
from volery.workers.models.registry import FAMILIES
from volery.workers.models.wrappers import unwrap

Head = Literal["lm", "classifier"] | None

# By what follows the family in an architecture's name.
_HEADS: dict[str, Head] = {
    "ForCausalLM": "lm",
    "ForSequenceClassification": "classifier",
    "ForMaskedLM": None,
    "ForPreTraining": None,
    "Model": None,
}
_MAX_SIZE = 1 << 24
_LOWER_LIMITS = {"num_hidden_layers": 1 << 12, "num_labels": 1 << 20, "vocab_size": 1 << 22}
_READ_KEYS = {*keys.HONOURED, *keys.NEUTRAL, *keys.ROPE_HONOURED, *keys.ROPE_NEUTRAL}
_READ_KEYS.update(*(family.own_keys for family in FAMILIES.values()))
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "half": torch.float16}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: Family
    vocabulary: VocabularySpec
    layers: tuple[LayerSpec, ...]
    causal: bool
    max_positions: int
    window: int  # the narrowest, even if max_context has made it needless; 0 for none
    ropes: dict[str, dict[str, Any]]  # transformers' `rope_parameters`, by the layers' names
    tied_embeddings: bool
    dtype: torch.dtype  # as stored
    scheme: Scheme  # by which it is quantised
    eos_ids: frozenset[int]
    suppressed_ids: frozenset[int] = frozenset()  # never generated
    architecture: str  # for messages
    head: Head
    classifier: HeadSpec  # if it classifies
    labels: tuple[str, ...]  # of that one's outputs
    pad_id: int | None

    @property
    def layer(self) -> LayerSpec:
        """The last. All have its `hidden`."""
        return self.layers[-1]

    @cached_property
    def pages(self) -> PagePlan:
        return plan_pages(self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.delta for layer in self.layers)

    @property
    def usual_context(self) -> int:
        """If max_context is not set."""
        usual = (usual_positions(x, self.max_positions) for x in self.ropes.values())
        return min(usual, default=self.max_positions)

    @property
    def pipeline_context(self) -> int:
        """Pipelines compute no windows, so their prompts must fit within any."""
        return min(self.usual_context, self.window or self.usual_context)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def generates(self) -> bool:
        return self.head == "lm"

    @property
    def head_name(self) -> str:
        return "model.embed_tokens.weight" if self.tied_embeddings else "lm_head.weight"

    @property
    def classifies(self) -> bool:
        return self.head == "classifier"

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    def check_ranks(self, num_ranks: int) -> None:
        layer = self.layer
        sizes = [
            n for n in range(1, layer.heads + 1) if all(x.takes_ranks(n) for x in set(self.layers))
        ]
        if num_ranks not in sizes:
            raise SetupError(
                f"tensor_parallel {num_ranks} does not divide the model's {layer.heads} heads and "
                f"{layer.kv_heads} KV heads; the sizes that do are {', '.join(map(str, sizes))}"
            )

    def kernel_shapes(self, block_size: int) -> list[KernelShape]:
        """One for each kind of layer."""
        shared_pages = self.pages.window or self.is_recurrent
        shapes = (
            KernelShape(
                hidden=x.hidden,
                intermediate=x.intermediate or x.hidden,
                heads=x.heads,
                kv_heads=x.kv_heads,
                head_dim=x.head_dim,
                qk_norm=x.qk_norm,
                vocab=self.vocab_size,
                block_size=block_size,
                two_way=not self.causal,
                activation=x.activation,
                window=x.window,
                sinks=x.sinks,
                rotary_dim=self._rope_table(x, 1).shape[1],
                v_norm=x.v_norm,
                stores_kv=x.kv_from is None,
                page_width=self.pages.width if shared_pages else 0,
                routing=x.experts.routing if x.experts else None,
                expert_width=x.experts.width if x.experts else 0,
                expert_bias=bool(x.experts and x.experts.bias),
                delta=x.delta,
            )
            for x in dict.fromkeys(self.layers)
        )
        return list(dict.fromkeys(shapes))

    def rope_tables(self, positions: int, device: torch.device) -> tuple[Tensor, ...]:
        """Each layer's. Layers with the same RoPE have the same tensor."""
        users = {x.rope: x for x in self.layers}
        tables = {name: self._rope_table(x, positions).to(device) for name, x in users.items()}
        return tuple(tables[x.rope] for x in self.layers)

    def _rope_table(self, layer: LayerSpec, positions: int) -> Tensor:
        """Attention kernels scale by 1 / sqrt(head_dim). Queries and keys both pass through this
        table, so if all of a head turns, its gain gives any other scale."""
        if layer.rope is None:
            return torch.empty(positions, 0)
        table = rope_table(self.ropes[layer.rope], layer.head_dim, positions)
        if layer.attention_scale is None:
            return table
        return table * math.sqrt(layer.attention_scale * math.sqrt(layer.head_dim))


def read_config(
    folder: Path, allow_unsupported: bool = False, max_context: int | None = None
) -> ModelConfig:
    problems = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """A line that is added by hand often has a twin further down, which would win."""
        last = dict(pairs)
        for key, value in pairs:
            if key in _READ_KEYS and value is not last[key] and value != last[key]:
                problems.append(f"config.json gives {key} twice, with different values")
        return last

    values = read_json(folder / "config.json", note_repeats)
    if (file := folder / "hf_quant_config.json").exists():  # where ModelOpt used to put it
        values.setdefault("quantization_config", read_json(file).get("quantization"))
    config = parse_config(values, allow_unsupported, max_context)
    file = folder / "generation_config.json"
    name, generation = (file.name, read_json(file)) if file.exists() else ("config.json", values)
    if config.generates:
        problems += unsupported_options(name, generation, keys.GENERATION_NEUTRAL)
    refuse_unless(allow_unsupported, problems)
    # A chat model often lists its end-of-turn token in only one of the two files.
    ends, suppressed = (
        _token_ids(name, generation, key, config.vocab_size)
        for key in ("eos_token_id", "suppress_tokens")
    )
    return replace(config, eos_ids=config.eos_ids | ends, suppressed_ids=suppressed)


def parse_config(
    values: dict[str, Any], allow_unsupported: bool = False, max_context: int | None = None
) -> ModelConfig:
    """`values` are those of a config.json, from any version of transformers.

    A sliding window that covers `max_context` hides nothing, and so is dropped.
    """
    values = unwrap(values)
    family, architecture, problems = _architecture(values)
    hf = _with_defaults(family, values)
    layers = family.layers(hf)
    for layer in set(layers):
        _check_sizes(layer)
    ropes, max_positions = {}, hf.max_position_embeddings
    for name, source in family.ropes(values, hf).items():
        if user := next((x for x in layers if x.rope == name), None):
            ropes[name], most, found = read_rope(source, user.head_dim, hf.max_position_embeddings)
            max_positions, problems = max(max_positions, most), problems + found
    context = max_context or max_positions
    if (vocabulary := family.vocabulary(hf)).padding_position is not None:
        max_positions -= int(vocabulary.padding_position) + 1
    if not isinstance(is_causal := values.get("is_causal"), bool | None):
        raise SetupError(f"config.json: is_causal must be true or false, not {is_causal!r:.80}")
    causal = not family.is_encoder and is_causal is not False
    head = next((head for end, head in _HEADS.items() if architecture.endswith(end)), None)
    if head == "lm" and not causal:
        head, architecture = None, f"{architecture} with two-way attention"
    try:
        scheme = read_scheme(values.get("quantization_config") or values.get("compression_config"))
    except SetupError as refusal:
        scheme = Scheme()
        problems.append(str(refusal))
    config = ModelConfig(
        family=family,
        vocabulary=vocabulary,
        layers=tuple(x if x.window < context else replace(x, window=0) for x in layers),
        causal=causal,
        max_positions=min(max_positions, _MAX_SIZE),
        window=min((x.window for x in layers if x.window), default=0),
        ropes=ropes,
        tied_embeddings=hf.tie_word_embeddings,
        dtype=_DTYPES.get(str(values.get("dtype") or values.get("torch_dtype")), torch.float32),
        scheme=scheme,
        eos_ids=_token_ids("config.json", values, "eos_token_id", hf.vocab_size),
        architecture=architecture,
        head=head,
        classifier=family.classifier(hf),
        labels=tuple(str(label) for _, label in sorted(hf.id2label.items())),
        pad_id=hf.pad_token_id,
    )
    own = {*family.own_keys, *family.parsed_keys}
    neutral = {key: x for key, x in keys.NEUTRAL.items() if key not in own}
    neutral |= _implied(config) | family.neutral_keys
    if isinstance(code := values.get("auto_map"), dict) and all(
        re.fullmatch(family.own_code, str(x)) for x in code.values()
    ):
        del neutral["auto_map"]
    if family.is_encoder:
        neutral |= keys.ENCODER_NEUTRAL
    else:
        problems += _layer_type_problems(config, hf, context)
    problems += unsupported_options("config.json", values, neutral)
    stated = len(values.get("id2label") or config.labels), values.get("num_labels")
    if config.classifies and stated[1] not in (None, stated[0]):
        problems.append("config.json has {} labels in id2label, but num_labels {}".format(*stated))
    refuse_unless(allow_unsupported, problems)
    return config


def _check_sizes(layer: LayerSpec) -> None:
    for name, size in (
        ("head_dim", layer.head_dim),
        ("linear_value_head_dim", layer.delta.value_dim if layer.delta else 8),
    ):
        if type(size) is not int or size % 8 or not 0 < size <= _MAX_SIZE:
            raise SetupError(f"config.json has {name} {size}, which must be a multiple of 8")
    groups = [("num_key_value_heads", layer.kv_heads, layer.heads)]
    if layer.delta:
        groups.append(("linear_num_key_heads", layer.delta.key_heads, layer.delta.value_heads))
    for name, count, heads in groups:
        if count < 1 or heads % count:
            raise SetupError(
                f"config.json has {name} {count}, which does not divide its {heads} heads"
            )
    if not 0 <= layer.eps <= 1:
        raise SetupError(f"config.json has rms_norm_eps {layer.eps}; it must be from 0 to 1")
    if type(layer.window) is not int or layer.window < 0:
        raise SetupError(f"config.json has sliding_window {layer.window!r:.80}, not a length")
    if (e := layer.experts) and not (e.width and e.count and 0 < (e.routing.top_k or 0) <= e.count):
        raise SetupError(
            f"config.json gives a token {e.routing.top_k} of {e.count} experts of width {e.width}"
        )


def _architecture(values: dict[str, Any]) -> tuple[Family, str, list[str]]:
    """The family, the architecture, and whether that is a variant which Volery does not know."""
    model_type, named = values.get("model_type"), values.get("architectures") or []
    if not isinstance(named, list) or not all(isinstance(name, str) for name in named):
        raise SetupError(f"config.json: architectures must list names, not {reprlib.repr(named)}")
    if not isinstance(model_type, str) or not (family := FAMILIES.get(model_type)):
        names = ", ".join(sorted({family.name for family in FAMILIES.values()}))
        raise SetupError(
            f"config.json has architecture {', '.join(named) or 'none'} and model_type "
            f"{reprlib.repr(model_type)}, which is not supported; Volery runs the {names} families"
        )
    # transformers goes by model_type, and early checkpoints spell their family LLaMA.
    alike = (x for x in FAMILIES.values() if x.own_keys == family.own_keys)
    known = [f"{x.name}{text}{y}".lower() for x in alike for text in ("", "Text") for y in _HEADS]
    problems = [
        f"config.json has architecture {name}, which is not supported"
        for name in named
        if name.lower() not in known
    ]
    usual = family.name + ("Model" if family.is_encoder else "ForCausalLM")
    return family, named[0] if named else usual, problems


def _with_defaults(family: Family, values: dict[str, Any]) -> Any:
    """transformers' configuration, of only those keys that we take from it."""
    for name in keys.SIZES:
        size, most = values.get(name), _LOWER_LIMITS.get(name, _MAX_SIZE)
        if size is not None and (type(size) is not int or not 1 <= size <= most):
            raise SetupError(
                f"config.json: {name} must be an integer from 1 to {most}, not {reprlib.repr(size)}"
            )
    for name, (low, high) in family.own_keys.items():
        number, kinds = values.get(name, low), (int,) if type(low) is int else (int, float)
        if (number, low) != (None, 0) and (type(number) not in kinds or not low <= number <= high):
            raise SetupError(
                f"config.json: {name} must be from {low:g} to {high:g}, not {reprlib.repr(number)}"
            )
    taken = *keys.PARSED, *family.own_keys, *family.parsed_keys
    given = {key: copy.deepcopy(values[key]) for key in taken if key in values}
    _import_validators()
    try:
        return AutoConfig.for_model(family.model_type, **given)
    except Exception as error:
        raise SetupError(
            f"config.json is not valid: {first_line(error.__cause__ or error)}"
        ) from error


@cache
def _import_validators() -> None:
    """Llama's and Gemma 4's configurations import these, and with them most of transformers and
    torch.distributed: over a second, for the names of activations, which neither validates. With
    an empty table, as where there is no torch, transformers accepts any name."""
    if (name := "transformers.activations") not in sys.modules:
        sys.modules[name] = cast(ModuleType, SimpleNamespace(ACT2FN={}))
        try:
            with contextlib.suppress(ImportError):  # a later release may need more of it
                import_module("transformers.utils.type_validators")
        finally:
            del sys.modules[name]


def _implied(config: ModelConfig) -> keys.Neutral:
    """Keys that only vLLM reads, and that change nothing if they agree with the others."""
    return {
        "bias": (False, config.layer.output_bias),
        "qkv_bias": (config.layer.qkv_bias,),
        "qk_norm": (config.layer.qk_norm,),
        "unpadded_vocab_size": (config.vocab_size,),
        "embedding_size": (config.layer.hidden,),
        "embedding_dim": (config.layer.hidden,),
    }


def _layer_type_problems(config: ModelConfig, hf: Any, context: int) -> list[str]:
    """Llama has no key for it, but transformers' cache cuts to a `sliding_window` that it finds,
    while its prefill does not. So that has no right answer, and nor has a window that sees
    ahead."""
    window = getattr(hf, "sliding_window", None)
    known = (
        config.family.layer_types
        if config.causal and window
        else set(config.family.layer_types) - {"sliding_attention"}
    )
    kinds = set(map(str, layer_types_of(hf))).difference(known)
    if kinds == {"sliding_attention"} and type(window) is int:
        problem = f"sliding_window {window}, which needs a max_context of at most that"
        return [f"config.json has {problem}"] * (window < context)
    stated = f"layer_types {', '.join(sorted(kinds))} and sliding_window {reprlib.repr(window)}"
    return [f"config.json has {stated}, which is not supported"] * bool(kinds)


def _token_ids(file: str, values: dict[str, Any], key: str, vocab_size: int) -> frozenset[int]:
    """Some checkpoints give -1 for none. An id that the model lacks is never generated."""
    value = values.get(key)
    ids = [x for x in (value if isinstance(value, list) else [value]) if x is not None]
    if any(type(x) is not int for x in ids):
        raise SetupError(f"{file}: {key} must be token ids, not {reprlib.repr(value)}")
    return frozenset(x for x in ids if 0 <= x < vocab_size)
