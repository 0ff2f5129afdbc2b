"""Puts one round in order, and sets what each member pays and pins.

Bids choose among the depth-first orders of the round's prefix tree. The tree's shape depends on the
worker's cache and never on bids, so the payments stay truthful:

- A prefix that is resident is *lifted*: its requests need not stay together. The worker pins it.
- If the round overflows the pool, and the prefixes that the last round leaves there are too large
  to pin, their requests go *first*, before anything can evict them.
"""

from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence

from volery.router.options import RouterOptions
from volery.router.scheduling.auction import hold_auction
from volery.router.scheduling.prefix_tree import PrefixNode, depth_first, lift, prefix_tree
from volery.router.scheduling.worker_view import Ticket, WorkerView

_CROWDED = 0.25  # of the usual share may be pinned in an overflowing pool: pins shrink its batch


def order_round(members: list[Ticket], worker: WorkerView, options: RouterOptions) -> list[Ticket]:
    if len(members) == 1 or options.admission == "fcfs":
        return members
    prompts, bids = [ticket.hashes for ticket in members], [ticket.bid for ticket in members]
    nodes = prefix_tree(prompts)
    if not any(bids):
        return [members[number] for number in depth_first(nodes[0])]
    if options.lift_resident:
        nodes = _reshape(nodes, members, worker, options.pin_fraction)
    order, payments = hold_auction(nodes, bids, [ticket.tenant for ticket in members])
    for ticket, payment in zip(members, payments, strict=True):
        ticket.payment = payment
    return [members[number] for number in order]


def _reshape(
    nodes: list[PrefixNode], members: list[Ticket], worker: WorkerView, share: float
) -> list[PrefixNode]:
    prompts = [ticket.hashes for ticket in members]
    pool = worker.about.limits.kv_tokens // worker.about.block_size
    resident: Container[int] = worker.cache.held

    def is_resident(node: PrefixNode) -> bool:
        return prompts[node.first][node.depth - 1] in resident

    if _distinct_blocks(nodes, prompts) > pool:
        resident = _left_by(reversed(worker.generation.latest), pool)
        found = [_match(hashes, resident) for hashes in prompts]
        warm = [i for i, hashes in enumerate(prompts) if 2 * found[i] > len(hashes)]
        size = len({block for i in warm for block in prompts[i][: found[i]]})
        if size > pool * share * _CROWDED and len(warm) < len(members):
            first = prefix_tree(prompts, warm)
            lift(first, is_resident, pool)
            rest = prefix_tree(prompts, sorted({*range(len(members))} - {*warm}))
            return [PrefixNode(0, 0, [first[0], rest[0]], fixed=True), *first, *rest]
    for number, blocks in lift(nodes, is_resident, int(pool * share)).items():
        members[number].pinned_blocks = blocks
    return nodes


def _distinct_blocks(nodes: list[PrefixNode], prompts: list[Sequence[int]]) -> int:
    repeats = sum(node.depth * (len(node.children) - 1) for node in nodes)
    return sum(map(len, prompts)) - repeats


def _left_by(newest_first: Iterable[Ticket], pool: int) -> set[int]:
    """The blocks of these requests that a pool still has after them, as it evicts the oldest."""
    blocks: set[int] = set()
    for ticket in newest_first:
        own = ticket.hashes[_match(ticket.hashes, blocks) :]
        if (pool := pool - len(own) - 1 - ticket.output_tokens // ticket.block_size) < 0:
            break
        blocks.update(own)
    return blocks


def _match(hashes: Sequence[int], blocks: Container[int]) -> int:
    return bisect_left(hashes, True, key=lambda block: block not in blocks)
