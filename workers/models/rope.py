"""The table of rotary position embeddings, with the scalings that do not depend on the length."""

import math
from typing import Any

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rope_table(rope: dict[str, Any], head_dim: int, positions: int) -> Tensor:
    """float32 [positions, head_dim]: each position's cosines, then its sines.

    Angles are rounded to float32 on purpose: that is what the models were trained with.
    """
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    gain = 1.0
    if rope["rope_type"] != "default":
        # Each scaling slows the low frequencies by `factor`, and keeps a share of the high ones.
        kept: Tensor | float = 0.0
        if rope["rope_type"] == "llama3":
            kept = _llama3_share(rope, frequencies)
        elif rope["rope_type"] == "yarn":
            kept, gain = _yarn_share(rope, head_dim), _yarn_gain(rope)
        frequencies = frequencies / rope["factor"] * (1 - kept) + frequencies * kept
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def _llama3_share(rope: dict[str, Any], frequencies: Tensor) -> Tensor:
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return ((turns - low) / (high - low)).clamp(0, 1)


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
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
