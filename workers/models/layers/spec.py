"""What a layer computes, apart from its weights. A compiled graph depends on these alone."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from volery.kernels.interface import Activation, DeltaSizes, Routing
from volery.workers.distributed.shards import Shard
from volery.workers.models.layers.stored import Shape

NormKind = Literal["rms", "layer"]


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    width: int  # of one
    routing: Routing
    bias: bool = False  # in the router too
    interleaved: bool = False  # stored as [in, out], with gate and up columns in turn
    # What a layer's dense MLP is to them, if it has one: an expert that all tokens share, behind a
    # gate (Qwen3.5); or a branch beside theirs, each with its own norms (Gemma 4).
    dense: Literal["shared", "beside"] | None = None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """By default Llama's: grouped-query attention with RoPE, then a SiLU-gated MLP, each after an
    RMSNorm."""

    hidden: int
    intermediate: int  # 0 if it has experts alone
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
    output_norms: bool = False  # what attention and the MLP add is normalised too, as in Gemma
    norm_offset: float = 0  # is added to the stored weights of its norms
    activation: Activation = "silu"
    gated: bool = True  # only GELU may do without
    fused: bool = False  # q, k and v are stored as one matrix, and so are gate and up
    rope: str | None = ""  # which of the model's RoPEs it has, if any
    reach: int = 0  # how far to each side a token sees in two-way attention; 0 is all the way
    # Only a decoder has these.
    window: int = 0  # how many keys a token sees, its own among them; 0 is all
    sinks: bool = False
    output_gate: bool = False  # each query head is stored with a gate for its result
    v_norm: bool = False  # which has no weights
    values_from_keys: bool = False  # the keys' matrix makes the values too
    kv_from: int | None = None  # the earlier layer whose keys and values it reads
    delta: DeltaSizes | None = None  # Gated DeltaNet takes the place of attention
    experts: ExpertsSpec | None = None
    token_input: int = 0  # the width of an input of its own that it gets for each token
    scaled: bool = False  # its result is multiplied by a stored number

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        """Of the keys that it stores for a token."""
        return 0 if self.delta or self.kv_from is not None else self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.delta.input_width if self.delta else self.q_width + 2 * self.kv_width

    @property
    def token_floats(self) -> int:
        """A bound on the elements of its live tensors, for each token."""
        own = 6 * self.hidden + 2 * self.qkv_width + 4 * self.q_width + 4 * self.intermediate
        if e := self.experts:
            own += 5 * e.count + e.routing.top_k * (2 * self.hidden + 4 * e.width)
        return own

    def takes_ranks(self, num_ranks: int) -> bool:
        if self.delta:
            return self.delta.key_heads % num_ranks == 0
        even = self.kv_heads % num_ranks == 0 or num_ranks % self.kv_heads == 0
        return even and self.heads % num_ranks == 0

    def for_shard(self, shard: Shard) -> Self:
        """One rank's part, as if it were a whole, narrower layer."""
        d, e = self.delta, self.experts
        return replace(
            self,
            heads=shard.size(self.heads),
            kv_heads=shard.size(self.kv_heads),
            intermediate=len(range(self.intermediate)[shard.in_groups(self.intermediate)]),
            delta=d
            and d._replace(
                key_heads=shard.size(d.key_heads), value_heads=shard.size(d.value_heads)
            ),
            experts=e and replace(e, width=len(range(e.width)[shard.in_groups(e.width)])),
        )


@dataclass(frozen=True, kw_only=True)
class VocabularySpec:
    """What stands before the first layer and after the last."""

    size: int
    eps: float  # of its norms
    embedding_scale: float = 1
    logit_divisor: float = 1
    logit_cap: float = 0  # logits become cap * tanh(logit / cap)
    norm_offset: float = 0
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
