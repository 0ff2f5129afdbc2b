"""The requests of a queue that share a large part of their prompts.

A request is filed under two of its cumulative hashes: those at the two greatest powers of two
within its length in blocks. So the cost does not grow with the prompt, and two prompts that share
half of the longer one are always in one group.
"""

from collections.abc import Callable, Iterator

from volery.router.scheduling.ticket import Ticket


class PrefixGroups:
    def __init__(self) -> None:
        self._groups: dict[int, dict[Ticket, None]] = {}  # each oldest first

    def add(self, ticket: Ticket) -> None:
        for key in _keys(ticket):
            self._groups.setdefault(key, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        for key in _keys(ticket):
            del self._groups[key][ticket]
            if not self._groups[key]:
                del self._groups[key]

    def sizes(self, ticket: Ticket) -> list[int]:
        return [len(self._groups[key]) for key in _keys(ticket)]

    def gather(
        self, ticket: Ticket, may_join: Callable[[Ticket], bool], searched: set[int]
    ) -> Iterator[Ticket]:
        """The ticket and then its groups, depth first. The caller removes each as it comes.

        A group in `searched` is passed over, so that a round reads each at most once.
        """
        yield ticket
        keys = [key for key in _keys(ticket) if key not in searched]
        searched.update(keys)  # both now, or the closer group's members would open the wider one
        for key in keys:
            for other in list(group := self._groups.get(key, {})):
                if other in group and may_join(other):
                    yield from self.gather(other, may_join, searched)


def _keys(ticket: Ticket) -> list[int]:
    """The deeper one first."""
    hashes = ticket.demand.hashes
    depth = 1 << len(hashes).bit_length() >> 1
    return [hashes[blocks - 1] for blocks in (depth, depth // 2) if blocks]
