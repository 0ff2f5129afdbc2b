"""What a layer computes, apart from its weights. A compiled graph depends on these alone."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from volery.protos.api.errors import SetupError
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.linear import LinearSpec, Shape

QK_NORMS = "self_attn.q_norm.weight", "self_attn.k_norm.weight"
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}

NormKind = Literal["rms", "layer"]


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """By default Llama's: grouped-query attention with RoPE, then a SiLU-gated MLP, each after an
    RMSNorm."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    residual_scale: float = 1  # of what attention and the MLP add to the hidden state
    norm: NormKind = "rms"
    norm_bias: bool = False
    post_norm: bool = False  # each norm follows its sum with the residual, as in BERT
    norms_input: bool = True  # whether attention has its norm
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = True  # only GELU may do without
    fused: bool = False  # q, k and v are stored as one matrix, and so are gate and up
    # Only two-way attention has these.
    rotary: bool = True
    rope_theta: float | None = None  # in place of the model's
    reach: int = 0  # how far to each side a token sees; 0 is all the way

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.linears["qkv"].rows

    @property
    def num_parameters(self) -> int:
        """Those of its matrices."""
        return sum(linear.rows * linear.columns for linear in self.linears.values())

    @property
    def linears(self) -> dict[str, LinearSpec]:
        """By Layer's fields. The stored names are Llama's."""
        q, kv, inner = self.q_width, self.kv_heads * self.head_dim, self.intermediate
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        gate_up = ({"mlp.gate_proj": inner} if self.gated else {}) | {"mlp.up_proj": inner}
        if self.fused:
            qkv = {"self_attn.qkv_proj": sum(qkv.values())}
            gate_up = {"mlp.gate_up_proj": sum(gate_up.values())}
        return {
            "qkv": LinearSpec(qkv, self.hidden, self.qkv_bias, "rows"),
            "output": LinearSpec({"self_attn.o_proj": self.hidden}, q, self.output_bias, "columns"),
            "gate_up": LinearSpec(gate_up, self.hidden, self.mlp_bias, "rows"),
            "down": LinearSpec({"mlp.down_proj": self.hidden}, inner, self.mlp_bias, "columns"),
        }

    @property
    def norms(self) -> dict[str, str]:
        """By Layer's fields, the stored name of each vector of its norms."""
        found = {}
        for name in _NORMS if self.norms_input else ["mlp_norm"]:
            found[name] = f"{_NORMS[name]}.weight"
            if self.norm_bias:
                found[f"{name}_bias"] = f"{_NORMS[name]}.bias"
        return found

    def stored_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = dict.fromkeys(self.norms.values(), (self.hidden,))
        for linear in self.linears.values():
            shapes |= linear.stored_shapes()
        return shapes | dict.fromkeys(QK_NORMS if self.qk_norm else (), (self.head_dim,))

    def check_ranks(self, num_ranks: int) -> None:
        """The KV heads divide the heads, so what divides them divides both."""
        if self.kv_heads % num_ranks:
            sizes = (str(n) for n in range(1, self.kv_heads + 1) if not self.kv_heads % n)
            raise SetupError(
                f"tensor_parallel {num_ranks} does not divide the model's {self.heads} heads and "
                f"{self.kv_heads} KV heads; the sizes that do are {', '.join(sizes)}"
            )

    def for_shard(self, shard: Shard) -> Self:
        """One rank's part, as if it were a whole, narrower layer."""
        self.check_ranks(shard.num_ranks)
        return replace(
            self,
            heads=shard.size(self.heads),
            kv_heads=shard.size(self.kv_heads),
            intermediate=shard.size(self.intermediate),
        )


@dataclass(frozen=True, kw_only=True)
class VocabularySpec:
    """What stands before the first layer and after the last."""

    size: int
    eps: float  # of its norms
    embedding_scale: float = 1
    logit_divisor: float = 1
    norm: NormKind = "rms"
    norm_bias: bool = False
    final_norm: bool = True
    # Only an encoder has these.
    embedding_norm: bool = False
    learned_positions: int = 0  # the rows of their table
    padding_position: int | None = None  # RoBERTa's real tokens count from the next one
    token_types: int = 0

    def stored_shapes(self, hidden: int) -> dict[str, Shape]:
        """Apart from any head."""
        tables = {
            "embed_tokens": self.size,
            "embed_positions": self.learned_positions,
            "embed_types": self.token_types,
        }
        shapes: dict[str, Shape] = {f"{x}.weight": (n, hidden) for x, n in tables.items() if n}
        for norm in ["embed_norm"] * self.embedding_norm + ["norm"] * self.final_norm:
            shapes[f"{norm}.weight"] = (hidden,)
            if self.norm_bias:
                shapes[f"{norm}.bias"] = (hidden,)
        return shapes
