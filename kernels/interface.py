"""The records that kernels take beside plain tensors. reference/ has their methods. Internal."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from volery.kernels.quantised import Weight

# "clamped" is gpt-oss's: (up + 1) * gate * sigmoid(slope * gate), with both held within a limit.
Activation = Literal["silu", "gelu", "gelu_tanh", "clamped"]


class PagedBatch(NamedTuple):
    """Where a packed batch of T tokens from S sequences sits in the paged KV cache. All int32.

    Sequence s owns the tokens query_starts[s] : query_starts[s + 1], which are the last of its
    kv_lens[s] tokens. Its i-th block is block_table[table_starts[s] + i].

    Two optional fields let many continuations share one copy of a prefix:

    gaps      [ prefix | candidate a | candidate b ]    A token does not see the keys from
                       ^-- b's gap --^                  gaps[t, 0] up to gaps[t, 1].

    suffixes  [ prompt ]  +  slots 40, 57, 71           The tokens are beams, and lie outside the
                                                        sequence. Each sees all kv_lens[s] keys,
                                                        and the slots in its row up to a -1.

    Three more change no result. They name groups of one-token sequences whose first shared_lens[s]
    keys are the same whole blocks. Attention reads those once for the group, and merges them with
    each member's own by log-sum-exp (Hydragen, arXiv 2402.05099).

    A batch may be padded to a fixed shape, with sequences that have no tokens, groups that have
    no members, and tokens after the last sequence's, whose attention is left unwritten. It must
    have more tokens than sequences if any sequence has several.
    """

    positions: Tensor  # [T] for RoPE
    slots: Tensor  # [T] block * block_size + offset, where the token's K and V go
    query_starts: Tensor  # [S + 1]
    kv_lens: Tensor  # [S]
    table_starts: Tensor  # [S]
    block_table: Tensor  # every sequence's block ids, end to end
    gaps: Tensor | None = None  # [T, 2]
    suffixes: Tensor | None = None  # [T, steps]
    members: Tensor | None = None  # sequences, group by group; then anything
    group_starts: Tensor | None = None  # [groups + 1] places in `members`
    shared_lens: Tensor | None = None  # [S] 0 outside a group
    state_slots: Tensor | None = None  # [S] each one's row of a recurrent layer's states
    plan: tuple[Tensor, ...] | None = None  # see Kernels.plan_attention

    @classmethod
    def of(cls, device: torch.device, **columns: Sequence[int]) -> "PagedBatch":
        tensor = partial(torch.tensor, dtype=torch.int32, device=device)
        fields: dict[str, Any] = {name: tensor(values) for name, values in columns.items()}
        return cls(**fields)


class Fp8(NamedTuple):
    """A [rows, n] matrix in E4M3, with float32 [rows, 1] scales that give each row full range."""

    values: Tensor
    scales: Tensor


class PenaltyRows(NamedTuple):
    """Which rows of the logits are penalised, and by which rows of the table. int32 [N] each."""

    of_logits: Tensor
    of_table: Tensor
    lengths: Tensor  # the entries in use, at least one
    longest: int


class Routing(NamedTuple):
    """A token takes its `top_k` experts, weighted by a softmax of their scores."""

    top_k: int
    renormalise: bool = True  # the softmax is over those alone, and not over all
    activation: Activation = "silu"
    slope: float = 1
    limit: float = 0


class ExpertWeights(NamedTuple):
    """Of E gated MLPs, each I wide, which is a multiple of EXPERT_WIDTH_STEP."""

    gate_up: Weight  # [E, 2 * I, hidden], packed
    down: Weight  # [E, hidden, I], packed
    gate_up_bias: Tensor | None = None  # [E, 2 * I]
    down_bias: Tensor | None = None  # [E, hidden]
    scales: Tensor | None = None  # [E] further factors for the results


EXPERT_WIDTH_STEP = 32


class Lora(NamedTuple):
    """The adapters of one matrix, whose rows come in up to four parts. Each adapter has a slot.

    With r = ranks[slot, part], that part gains x @ down[slot, part, :r].T @ up[slot, :r, part's].
    What lies beyond r is never read.
    """

    down: Tensor  # [slots, parts, most rank, in]
    up: Tensor  # [slots, most rank, out]
    ranks: Tensor  # int32 [slots, parts], multiples of LORA_RANK_STEP, up to 512
    widths: tuple[int, ...]  # of the parts


LORA_RANK_STEP = 4


class DeltaSizes(NamedTuple):
    """Of a Gated DeltaNet layer. Consecutive value heads share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Those of q, k and v, which pass the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def input_width(self) -> int:
        return self.channels + self.value_width

    @property
    def matrix_floats(self) -> int:
        return self.value_width * self.key_dim

    @property
    def state_floats(self) -> int:
        """A sequence's: a matrix for each value head, and then the convolution's last inputs."""
        return self.matrix_floats + (self.taps - 1) * self.channels


class DeltaWeights(NamedTuple):
    """All float32."""

    convolution: Tensor  # [taps, channels], the oldest input's first
    decay: Tensor  # [2, value heads]: A_log, and dt_bias
    norm: Tensor  # [value_dim]
