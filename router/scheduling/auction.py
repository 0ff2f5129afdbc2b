"""One round's auction, after Harris, Prasad, Trockman, Haghtalab and Jordan (arXiv 2609.40070).

A bid is what moving from the end of the round to its front is worth: place k of n, from 1, earns
the share (n - k) / (n - 1) of it. Of all the depth-first orders of the round's prefix tree, taking
children by falling mean bid has the most welfare, the sum of bid times share.

A tenant's VCG payment is the others' best welfare with its bids at zero, less their welfare now.
With S a subtree's bids without the tenant's and N its requests, that is the sum of

    max(0, S_B * N_A - S_A * N_B) / (n - 1)     over siblings A served before B.

Only an A that holds one of its bids adds anything, so only the tenant's own paths are walked.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from volery.router.scheduling.prefix_tree import PrefixNode, depth_first


def hold_auction(
    nodes: list[PrefixNode], bids: Sequence[int], tenants: Sequence[str]
) -> tuple[list[int], list[int]]:
    """The requests' numbers in order, and each request's payment. It sorts the nodes' children.

    A tenant's payment is split in proportion to bid times share, and each part is rounded down.
    """
    harm = dict.fromkeys(tenants, 0)  # payments, times n - 1
    subtrees: dict[PrefixNode, tuple[int, int, dict[str, int]]] = {}  # S, N, and S by tenant
    for node in reversed(nodes):
        if len(requests := [x for x in node.children if isinstance(x, int)]) == len(node.children):
            # Most nodes. Every N is 1, so a request harms the others by their bids behind it.
            node.children[:] = requests = sorted(requests, key=bids.__getitem__, reverse=True)
            total, stakes = 0, dict[str, int]()
            for x in reversed(requests):
                tenant, bid = tenants[x], bids[x]
                stakes[tenant], total = stakes.get(tenant, 0) + bid, total + bid
                harm[tenant] += total - stakes[tenant]
            subtrees[node] = total, len(requests), stakes
            continue
        parts = [
            (bids[x], 1, {tenants[x]: bids[x]}) if isinstance(x, int) else subtrees.pop(x)
            for x in node.children
        ]
        keys = [0 if node.fixed else -total / count for total, count, _ in parts]
        ranks = sorted(range(len(parts)), key=keys.__getitem__)  # ties stay in order of arrival
        node.children = [node.children[i] for i in ranks]
        siblings = _Siblings([parts[i] for i in ranks], sorted(keys))
        if len(parts) > 1 and not node.fixed:
            for tenant, own in siblings.stakes.items():
                harm[tenant] += siblings.harm(own)
        stakes = {tenant: sum(own.values()) for tenant, own in siblings.stakes.items()}
        subtrees[node] = siblings.bids_before[-1], siblings.counts_before[-1], stakes

    order = depth_first(nodes[0])
    last, gains = len(order) - 1, [0] * len(order)
    welfare = dict.fromkeys(tenants, 0)
    for place, number in enumerate(order):
        gains[number] = gain = bids[number] * (last - place)
        welfare[tenants[number]] += gain
    return order, [
        gain and min(max(harm[tenant], 0), welfare[tenant]) * gain // (welfare[tenant] * last)
        for gain, tenant in zip(gains, tenants, strict=True)
    ]


class _Siblings:
    """A node's subtrees in their order, with the running sums that price any tenant quickly."""

    def __init__(self, parts: list[tuple[int, int, dict[str, int]]], keys: list[float]) -> None:
        self._keys = keys  # minus the means
        self._bids, self._counts, by_tenant = zip(*parts, strict=True)
        self.bids_before = list(accumulate(self._bids, initial=0))
        self.counts_before = list(accumulate(self._counts, initial=0))
        self.stakes: dict[str, dict[int, int]] = defaultdict(dict)  # a tenant's bids, by place
        for place, stakes in enumerate(by_tenant):
            for tenant, stake in stakes.items():
                if stake:
                    self.stakes[tenant][place] = stake

    def harm(self, own: dict[int, int]) -> int:
        """The sum above. The other subtrees that would overtake an A follow it in one run. The
        pairs that both hold the tenant's bids are then settled by sorting them."""
        bids_before, counts_before = self.bids_before, self.counts_before
        total, left, ends = 0, [], []
        for place, stake in own.items():
            rest, count = self._bids[place] - stake, self._counts[place]
            end = bisect_left(self._keys, -rest / count, place + 1)
            total += count * (bids_before[end] - bids_before[place + 1])
            total -= rest * (counts_before[end] - counts_before[place + 1])
            left.append((rest, count))
            ends.append(end)
        if len(own) == 1:
            return total
        places = list(own)
        own_bids = [0, *accumulate([self._bids[place] for place in places])]
        own_counts = [0, *accumulate([self._counts[place] for place in places])]
        for after, (rest, count) in enumerate(left, 1):  # take its own subtrees out of the runs
            end = bisect_left(places, ends[after - 1], after)
            total -= count * (own_bids[end] - own_bids[after])
            total += rest * (own_counts[end] - own_counts[after])
        return total + _welfare(sorted(left, key=lambda x: -x[0] / x[1])) - _welfare(left)


def _welfare(subtrees: list[tuple[int, int]]) -> int:
    """The part that depends on their order: each one's bids times the requests after it."""
    total = ahead = 0
    for bids, count in subtrees:
        total += ahead * count
        ahead += bids
    return total
