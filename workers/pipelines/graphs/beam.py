"""One step of beam search, for R requests at once, as a static tensor program.

The rule is transformers'. Of all one-token extensions of the live beams, take the best 2W. Those
that end and are among the first W compete for the W finished places, on their sum of
log-probabilities over length ** penalty. The best W that go on are the next live beams. A request
is over when its best live beam, divided likewise, is no better than its worst finished one.

No KV ever moves. Step s writes the beams' KV to fresh slots, and each beam carries the list of its
own slots, which is all that has to be reordered. An empty place has a score of minus infinity.
"""

from typing import Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from volery.kernels.quantised import from_tensors
from volery.kernels.reference import Kernels
from volery.workers.models.layers.ends import lm_logits
from volery.workers.models.layers.spec import VocabularySpec

NOTHING = -torch.inf

T = TypeVar("T")  # a tensor, its register or its first value


class Search(NamedTuple, Generic[T]):
    """The state between steps. There are B live beams a request: 1 at first, and then W."""

    step: T  # [1] tokens in each live beam
    sums: T  # [R, B]
    tokens: T  # [R * B, steps], then -1
    suffixes: T  # [R * B, steps] KV slots, then -1
    nodes: T  # [R, B] in the trie
    done_scores: T  # [R, W] best first
    done_tokens: T  # [R, W, steps]
    done_nodes: T  # [R, W]
    open: T  # [R] whether the request can still improve


class Extensions(NamedTuple):
    """A request's best extensions, best first. All are [R, K]."""

    sums: Tensor
    parents: Tensor  # rows of the state's `tokens`
    tokens: Tensor
    nodes: Tensor
    ends: Tensor
    goes_on: Tensor


def beam_step(
    k: Kernels,
    spec: VocabularySpec,
    end_ids: tuple[int, ...],
    *,
    x: Tensor,
    final_norm: Tensor,
    divisors: Tensor,
    kv_lens: Tensor,
    first_slot: Tensor,
    **named: Tensor,
) -> tuple[Tensor, ...]:
    """Returns the next Search; the model's next token ids, positions and slots; the finished
    scores as lists; and whether any request is open. divisors[s] is (s + 1) ** penalty.

    x is [R * B, hidden]. `named` holds the Search, the head and any arguments of `_in_catalogue`.
    """
    s: Search[Tensor] = Search._make(map(named.pop, Search._fields))
    (requests, width), steps = s.done_scores.shape, s.tokens.shape[1]
    x = x[torch.arange(s.sums.numel(), device=x.device)]  # tells the compiler its length
    head = {name: named.pop(name) for name in list(named) if name.startswith("head")}
    logits = lm_logits(k, spec, x, final_norm, from_tensors("head", head))
    offsets = s.sums.flatten()[:, None] - _log_sum_exp(logits)
    count = extensions_kept(width, len(end_ids))
    if named:
        e = _in_catalogue(s, logits, offsets, count, **named)
    else:
        e = _free(s, logits, offsets, count, end_ids)
    now = torch.arange(steps, device=x.device) == s.step
    tokens = torch.where(now, e.tokens[:, :width, None], s.tokens[e.parents[:, :width]])

    # NaN ranks first, so a request whose scores are spoilt shows it in its result.
    finishing = ((e.ends | e.sums.isnan()) & s.open[:, None])[:, :width]
    scores = torch.where(finishing, e.sums[:, :width] / divisors[s.step], NOTHING)
    done_scores, kept = torch.cat([s.done_scores, scores], 1).topk(width)
    done_tokens = _pick(torch.cat([s.done_tokens, tokens], 1), kept)
    done_nodes = torch.cat([s.done_nodes, e.nodes[:, :width]], 1).gather(1, kept)

    sums, live = torch.where(e.goes_on, e.sums, NOTHING).topk(width)
    still_open = s.open & (sums[:, 0] / divisors[s.step] > done_scores[:, -1])
    rows = torch.arange(requests * width, device=x.device, dtype=torch.int32)
    slots = first_slot + s.step * (requests * width) + rows
    parents, next_ids = (column.gather(1, live).flatten() for column in (e.parents, e.tokens))
    following = Search(
        step=s.step + 1,
        sums=sums,
        tokens=torch.where(now, next_ids[:, None], s.tokens[parents]),
        suffixes=torch.where(now, slots[:, None], s.suffixes[parents]),
        nodes=e.nodes.gather(1, live),
        done_scores=done_scores,
        done_tokens=done_tokens,
        done_nodes=done_nodes,
        open=still_open,
    )
    positions = (kv_lens + s.step)[:, None].expand(requests, width).flatten()
    listed = torch.where(done_scores == NOTHING, torch.nan, done_scores.double())
    return *following, next_ids, positions.contiguous(), slots, listed, still_open.any()


def extensions_kept(width: int, num_end_ids: int) -> int:
    """Enough that W go on, even if every beam's every end token is among them."""
    return width * max(2, 1 + num_end_ids)


def _free(
    s: Search[Tensor], logits: Tensor, offsets: Tensor, count: int, end_ids: tuple[int, ...]
) -> Extensions:
    if (lacking := count - logits.shape[1]) > 0:
        logits = F.pad(logits, (0, lacking), value=NOTHING)
    sums, parents, columns = _best(s, logits, offsets, count)
    tokens = torch.where(sums > NOTHING, columns, 0).int()
    ends = (s.step == s.tokens.shape[1] - 1).expand_as(tokens)
    for end_id in end_ids:
        ends = ends | (tokens == end_id)
    return Extensions(sums, parents, tokens, torch.zeros_like(tokens), ends, ~ends)


def _in_catalogue(
    s: Search[Tensor],
    logits: Tensor,
    offsets: Tensor,
    count: int,
    *,
    first_edges: Tensor,
    edge_tokens: Tensor,
    starts: Tensor,
    ends: Tensor,
    fan: Tensor,
    counts: Tensor | None = None,
) -> Extensions:
    """Only those of a beam's children in the trie compete below which an allowed row lies, so the
    mask comes before the top-k.

    trie.py describes the arguments. `fan` counts from 0 to any node's number of children.
    `counts` has each request's running count of allowed rows, unless all are.
    """

    def any_allowed(first: Tensor, end: Tensor) -> Tensor:
        if counts is None:
            return first < end
        request = torch.arange(s.sums.shape[0], device=fan.device)[:, None, None]
        return counts[request, first] < counts[request, end]

    first, end = first_edges[s.nodes][..., None], first_edges[s.nodes + 1][..., None]
    real = first + fan < end  # [R, B, fan]
    edges = torch.where(real, first + fan, 0)
    if counts is not None:
        real = real & any_allowed(starts[edges + 1], ends[edges + 1])
    children = logits.gather(1, edge_tokens[edges].flatten(0, 1).long())
    children = torch.where(real.flatten(0, 1), children, NOTHING)

    sums, parents, columns = _best(s, children, offsets, count)
    edges = torch.where(sums > NOTHING, first.flatten()[parents] + columns, 0).int()
    reached = (edges + 1)[..., None]  # [R, K, 1]
    branches = first_edges[reached + 1] > first_edges[reached]
    first_child = torch.where(branches, first_edges[reached] + 1, 0)
    own_end = torch.where(branches, starts[first_child], ends[reached])
    is_item, goes_on = any_allowed(starts[reached], own_end), any_allowed(own_end, ends[reached])
    return Extensions(
        sums, parents, edge_tokens[edges], edges + 1, is_item[..., 0], goes_on[..., 0]
    )


def _best(
    s: Search[Tensor], logits: Tensor, offsets: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each beam's best, merged for each request: their sums, beams and columns of `logits`."""
    requests, beams = s.sums.shape
    values, columns = logits.topk(count, sorted=False)
    sums, places = (values + offsets).view(requests, beams * count).topk(count)
    parents = places // count + beams * torch.arange(requests, device=logits.device)[:, None]
    return sums, parents, columns[parents, places % count]


def _log_sum_exp(logits: Tensor) -> Tensor:
    """Compiled, a float32 sum over a vocabulary runs in sequence, and would be off by 1e-5."""
    peak = logits.amax(1, keepdim=True)
    return peak + (logits - peak).exp().sum(1, keepdim=True, dtype=torch.float64).log().float()


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    """[R, N, steps] at [R, W] places."""
    return rows.gather(1, places[..., None].expand(-1, -1, rows.shape[2]))
