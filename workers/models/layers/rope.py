"""Rotary position embeddings, with the scalings that do not change within a sequence."""

import math
import reprlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from volery.common.strictness import unsupported_options
from volery.protos.api.errors import SetupError
from volery.workers.models import keys

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
}
_ORIGINAL, _SHARE = "original_max_position_embeddings", "partial_rotary_factor"
_LISTS = "short_factor", "long_factor"
_MAY_BE_ZERO = "beta_fast", "beta_slow", "mscale", "mscale_all_dim"  # which means their default


class RopeSource(NamedTuple):
    """Where a family has one of its RoPEs."""

    values: dict[str, Any]  # with the keys that a Llama's config.json would have for it
    theta: float = 10_000.0  # if they give none
    share: float | None = None  # likewise for partial_rotary_factor, if the family reads that
    types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")


def read_rope(
    source: RopeSource, head_dim: int, positions: int
) -> tuple[dict[str, Any], int, list[str]]:
    """transformers' `rope_parameters`, the most positions that those allow, and what is ambiguous
    or not supported."""
    stated, problems = _merge_spellings(source.values)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": source.theta, **stated}
    neutral = keys.ROPE_NEUTRAL | {"rope_type": source.types, "rope_dim": (head_dim,)}
    neutral |= {key: () for key in rope if key.endswith("_attention")}  # for each kind of layer
    if source.share is None:
        neutral[_SHARE] = (1,)
    problems += unsupported_options("config.json's RoPE", rope, neutral)
    if rope["rope_type"] not in source.types:
        rope["rope_type"] = "default"
    rope[_SHARE] = 1 if source.share is None else rope.get(_SHARE, source.share)
    if (kind := rope["rope_type"]) in ("llama3", "yarn", "longrope"):
        rope.setdefault(_ORIGINAL, positions)
    _check_numbers(rope)
    _check_dimensions(rope, head_dim)
    if kind == "longrope":
        rope.setdefault("factor", positions / rope[_ORIGINAL])
    if kind == "yarn":  # Qwen's users turn it on without raising max_position_embeddings
        rope.setdefault("factor", positions / rope[_ORIGINAL])
        positions = max(positions, int(rope[_ORIGINAL] * rope["factor"]))
        if "attention_factor" in rope and rope.get("attn_factor", 1) != 1:
            problems.append("config.json's RoPE has both attention_factor and attn_factor")
    return rope, positions, problems


def _merge_spellings(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A setting may stand in either of two blocks or outside them, and some have two names.

    transformers would drop one block whole. Where two values differ, the first here stays.
    """
    found = [(name, name, values.get(name)) for name in (_ORIGINAL, _SHARE)]
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(block := values.get(name) or {}, dict):
            raise SetupError(f"config.json: {name} must be an object, not {reprlib.repr(block)}")
        for key in sorted(block):
            setting = "rope_type" if key == "type" else key
            if setting == "rope_type" and block[key] in ("su", "yarn") and _LISTS[0] in block:
                found.append((setting, f"{name}.{key}", "longrope"))  # Phi-3's older names
                continue
            # transformers writes this wherever there is no scaling, so it contradicts nothing.
            if (setting, block[key]) != ("rope_type", "default"):
                found.append((setting, f"{name}.{key}", block[key]))
    found += [("rope_theta", name, values.get(name)) for name in ("rope_theta", "rotary_emb_base")]

    rope: dict[str, Any] = {}
    places: dict[str, str] = {}
    problems = []
    for setting, place, value in found:
        if value is not None and places.setdefault(setting, place) == place:
            rope[setting] = value
        elif value is not None and value != rope[setting]:
            first = f"{places[setting]} {reprlib.repr(rope[setting])}"
            problems.append(f"config.json has both {first} and {place} {reprlib.repr(value)}")
    return rope, problems


def _check_numbers(rope: dict[str, Any]) -> None:
    for key in _REQUIRED[rope["rope_type"]]:
        if key not in rope:
            raise SetupError(f"config.json: RoPE of type {rope['rope_type']} needs {key}")
    for key in sorted(rope.keys() & keys.ROPE_HONOURED - {"rope_type", "truncate", *_LISTS}):
        value, low = rope[key], 1 if key == "rope_theta" else 1e-6
        if type(value) not in (int, float) or not (
            low < value < 1e18 or (value == 0 and key in _MAY_BE_ZERO)
        ):
            raise SetupError(
                f"config.json: RoPE's {key} must be a number above {low:g} and below 1e18, "
                f"not {reprlib.repr(value)}"
            )
    if rope["rope_type"] == "llama3" and rope["low_freq_factor"] > rope["high_freq_factor"]:
        raise SetupError("config.json: RoPE's low_freq_factor is above its high_freq_factor")


def _check_dimensions(rope: dict[str, Any], head_dim: int) -> None:
    if not 2 <= (dim := int(head_dim * rope[_SHARE])) <= head_dim or dim % 2:
        raise SetupError(f"config.json: {_SHARE} {rope[_SHARE]} does not suit heads of {head_dim}")
    for key in _LISTS if rope["rope_type"] == "longrope" else ():
        factors = rope[key] if isinstance(rope[key], list) else []
        if len(factors) != dim // 2 or not all(
            type(x) in (int, float) and 1e-6 < x < 1e18 for x in factors
        ):
            raise SetupError(f"config.json: RoPE's {key} must be {dim // 2} positive numbers")
        if rope[_ORIGINAL] < 2:
            raise SetupError(f"config.json: {_ORIGINAL} must be at least 2")


def usual_positions(rope: dict[str, Any], positions: int) -> int:
    """LongRoPE turns all positions differently once a sequence is past its original length. A cache
    cannot follow that, so a table is for short sequences or for long ones, by its own length."""
    return min(int(rope[_ORIGINAL]), positions) if rope["rope_type"] == "longrope" else positions


def rope_table(rope: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """float32 [positions, the dimensions that turn]: each position's cosines, then its sines.

    Angles are rounded to float32 on purpose: that is what the models were trained with.
    """
    kind, turning = rope["rope_type"], int(head_dim * rope[_SHARE])
    dim = head_dim if kind == "proportional" else turning
    wavelengths = rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    frequencies, gain = 1.0 / wavelengths, 1.0
    if kind == "proportional":  # the whole head is paired, and the slowest pairs stand still
        frequencies[turning // 2 :] = 0
        frequencies /= rope.get("factor", 1)
    elif kind == "longrope":
        frequencies = 1.0 / (torch.tensor(rope[_LISTS[positions > rope[_ORIGINAL]]]) * wavelengths)
        usual = math.sqrt(1 + math.log(max(rope["factor"], 1), rope[_ORIGINAL]))
        gain = rope.get("attention_factor", usual)
    elif kind != "default":
        # Each scaling slows the low frequencies by `factor`, and keeps a share of the high ones.
        kept: Tensor | float = 0.0
        if kind == "llama3":
            kept = _llama3_share(rope, frequencies)
        elif kind == "yarn":
            kept, gain = _yarn_share(rope, dim), _yarn_gain(rope)
        frequencies = frequencies / rope["factor"] * (1 - kept) + frequencies * kept
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def _llama3_share(rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return ((turns - low) / (high - low or 1e-6)).clamp(0, 1)


def _yarn_share(rope: dict[str, Any], head_dim: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return head_dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low = pair_that_turns(rope.get("beta_fast") or 32)
    high = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    correction = rope.get("attn_factor", 1)  # as in YaRN's own code; transformers ignores it
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return correction * gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return correction * gain(1)
