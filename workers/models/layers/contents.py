"""The matrices and vectors that a layer has, by the names that it computes with.

The stored names are Llama's, where Llama has such a tensor. experts.py has the experts' own.
"""

from functools import partial

import torch
from torch import Tensor

from volery.workers.models.layers import experts
from volery.workers.models.layers.spec import LayerSpec
from volery.workers.models.layers.stored import (
    LinearSpec,
    Part,
    Shape,
    VectorSpec,
    norm,
    sections,
    whole,
)


def linears(s: LayerSpec) -> dict[str, LinearSpec]:
    found = _delta_linears(s) if s.delta else _attention_linears(s)
    if inner := s.intermediate:
        names = ["mlp.gate_proj"] * s.gated + ["mlp.up_proj"]
        parts = (
            sections("mlp.gate_up_proj", inner, inner)
            if s.fused
            else tuple(whole(x, inner) for x in names)
        )
        found["gate_up"] = LinearSpec(parts, s.hidden, s.mlp_bias, "rows", in_groups=True)
        found["down"] = LinearSpec(
            (whole("mlp.down_proj", s.hidden),), inner, s.mlp_bias, "columns", in_groups=True
        )
    if e := s.experts:
        found["router"] = LinearSpec((whole("mlp.gate", e.count),), s.hidden, e.bias, exact=True)
        if e.dense == "shared":
            found["shared_gate"] = LinearSpec(
                (whole("mlp.shared_expert_gate", 1),), s.hidden, exact=True
            )
    if width := s.token_input:
        found["input_gate"] = LinearSpec((whole("per_layer_input_gate", width),), s.hidden)
        found["input_out"] = LinearSpec((whole("per_layer_projection", s.hidden),), width)
    return found


def vectors(s: LayerSpec) -> dict[str, VectorSpec]:
    found = {}
    for name, stored in _norms(s).items():
        found[name] = norm(f"{stored}.weight", s.hidden, s.norm_offset)
        if s.norm_bias:
            found[f"{name}_bias"] = norm(f"{stored}.bias", s.hidden)
    if s.delta:
        found |= _delta_vectors(s)
    elif s.qk_norm:
        names = ["self_attn.q_norm.weight"] + ["self_attn.k_norm.weight"] * bool(s.kv_width)
        parts = tuple(whole(name, s.head_dim) for name in names)
        found["qk_norm"] = VectorSpec(
            parts, arrange=partial(_head_norms, s), exact=bool(s.norm_offset)
        )
    if s.sinks:
        found["sinks"] = VectorSpec((whole("self_attn.sinks", s.heads),), split=True)
    if s.experts and s.experts.dense == "beside":
        scale = (whole("router.scale", s.hidden),)
        found["router_norm"] = VectorSpec(scale, arrange=lambda x: x / s.hidden**0.5, exact=True)
        scales = (whole("router.per_expert_scale", s.experts.count),)
        found["expert_scales"] = VectorSpec(scales, exact=True)
    if s.scaled:
        found["scale"] = VectorSpec((whole("layer_scalar", 1),))
    return found


def stored_shapes(s: LayerSpec) -> dict[str, Shape]:
    specs: list[LinearSpec | VectorSpec] = [*vectors(s).values(), *linears(s).values()]
    shapes = {name: shape for spec in specs for name, shape in spec.stored_shapes().items()}
    return shapes | (experts.stored_shapes(s.experts, s.hidden) if s.experts else {})


def active_parameters(s: LayerSpec) -> int:
    """Those of the matrices that one token passes."""
    chosen = s.experts.routing.top_k * s.experts.width if s.experts else 0
    return sum(x.rows * x.columns for x in linears(s).values()) + 3 * chosen * s.hidden


def _norms(s: LayerSpec) -> dict[str, str]:
    names = {"attention_norm": "input_layernorm"} if s.norms_input else {}
    if not s.output_norms:
        return names | {"mlp_norm": "post_attention_layernorm"}
    names["attention_output_norm"] = "post_attention_layernorm"
    names["mlp_norm"] = "pre_feedforward_layernorm"
    names["mlp_output_norm"] = "post_feedforward_layernorm"
    if s.experts and s.experts.dense == "beside":
        names["dense_output_norm"] = "post_feedforward_layernorm_1"
        names["experts_norm"] = "pre_feedforward_layernorm_2"
        names["experts_output_norm"] = "post_feedforward_layernorm_2"
    return names | ({"input_norm": "post_per_layer_input_norm"} if s.token_input else {})


def _head_norms(s: LayerSpec, joined: Tensor) -> Tensor:
    rows = joined.view(-1, s.head_dim) + s.norm_offset
    return (
        torch.cat([rows, torch.ones(1, s.head_dim, device=rows.device)])
        if s.v_norm and s.kv_width
        else rows
    )


def _attention_linears(s: LayerSpec) -> dict[str, LinearSpec]:
    found, dim = {}, s.head_dim
    q = whole("self_attn.q_proj", s.q_width, dim)
    if s.output_gate:
        q = Part(q.name, (dim, dim), repeats=s.heads, head_rows=dim)
        found["output_gate"] = LinearSpec((q._replace(section=1),), s.hidden, s.qkv_bias, "rows")
    names = ("k", "k" if s.values_from_keys else "v") if s.kv_width else ()
    parts = q, *(whole(f"self_attn.{x}_proj", s.kv_width, dim) for x in names)
    if s.fused:
        parts = sections("self_attn.qkv_proj", *(x.rows for x in parts), head_rows=dim)
    output = LinearSpec((whole("self_attn.o_proj", s.hidden),), s.q_width, s.output_bias, "columns")
    return {"qkv": LinearSpec(parts, s.hidden, s.qkv_bias, "rows"), "output": output} | found


def _delta_linears(s: LayerSpec) -> dict[str, LinearSpec]:
    assert s.delta
    width, heads = s.delta.value_width, s.delta.value_heads
    inputs = *_channels(s, "linear_attn.in_proj_qkv"), whole("linear_attn.in_proj_z", width)
    gates = tuple(whole(f"linear_attn.in_proj_{x}", heads) for x in "ba")
    return {
        "qkv": LinearSpec(inputs, s.hidden, split="rows"),
        "gates": LinearSpec(gates, s.hidden, split="rows", exact=True),
        "output": LinearSpec((whole("linear_attn.out_proj", s.hidden),), width, split="columns"),
    }


def _delta_vectors(s: LayerSpec) -> dict[str, VectorSpec]:
    """DeltaWeights' fields."""
    assert s.delta
    filters = _channels(s, "linear_attn.conv1d.weight")
    decay = tuple(whole(f"linear_attn.{x}", s.delta.value_heads) for x in ("A_log", "dt_bias"))
    return {
        "convolution": VectorSpec(
            filters, True, (1, s.delta.taps), lambda x: x[:, 0].T, exact=True
        ),
        "decay": VectorSpec(decay, True, arrange=lambda x: x.view(2, -1), exact=True),
        "delta_norm": VectorSpec(
            (whole("linear_attn.norm.weight", s.delta.value_dim),), exact=True
        ),
    }


def _channels(s: LayerSpec, name: str) -> tuple[Part, ...]:
    assert s.delta
    keys = s.delta.key_heads * s.delta.key_dim
    return sections(name, keys, keys, s.delta.value_width)
