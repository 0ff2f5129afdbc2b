"""The chunked hash tree against the paper's definitions, worked out afresh at each step."""

from hypothesis import given, settings
from hypothesis import strategies as st

from volery.workers.engine.scheduling.feather.tree import ChunkedHashTree


def keys_of(chunks):
    """Cumulative, as hashes are: a key is the whole prefix."""
    return [chunks[: i + 1] for i in range(len(chunks))]


def common(texts):
    return (
        sum(all(key in keys_of(text) for text in texts) for key in keys_of(texts[0]))
        if texts
        else 0
    )


class BruteForce:
    def __init__(self):
        self.waiting, self.running, self.working_set = {}, {}, set()

    def settle(self):
        held = {key for text in (self.waiting | self.running).values() for key in keys_of(text)}
        self.working_set &= held
        self.working_set |= {key for text in self.running.values() for key in keys_of(text)}

    def missing(self, request):
        return len(set(keys_of(self.waiting[request])) - self.working_set)

    def having(self, prefix, requests):
        return [request for request, text in requests.items() if text.startswith(prefix)]


OPERATIONS = st.lists(
    st.one_of(
        st.text("ab", max_size=7),
        st.text("ab", max_size=3).map("abab".__add__),
        st.tuples(
            st.sampled_from(["best", "best", "add", "remove", "preempt"]), st.integers(0, 20)
        ),
    ),
    min_size=20,
    max_size=80,
)


@settings(max_examples=120)
@given(OPERATIONS)
def test_best_candidate_missing_counts_and_tip(operations):
    tree, truth = ChunkedHashTree(), BruteForce()
    for number, operation in enumerate(operations):
        if isinstance(operation, str):
            tree.insert(number, keys_of(operation))
            truth.waiting[number] = operation
        else:
            apply(tree, truth, *operation)
        truth.settle()

        running = list(truth.running.values())
        assert tree.tip == common(running)
        if truth.waiting:
            assert tree.find_best() == min(truth.waiting, key=truth.missing)
        for request, text in truth.waiting.items():
            effect, kept = tree.effect(request), common([*running, text])
            assert (effect.missing, effect.kept) == (truth.missing(request), kept)
            assert effect.lost == (common(running) - kept if running else 0)
            assert effect.waiting == len(truth.having(text[:kept], truth.waiting))

            everyone, half = truth.waiting | truth.running, text[: (len(text) + 1) // 2]
            group = truth.having(half, everyone) if text else [request]
            assert effect.group_size == len(group)
            assert len(half) <= effect.group_depth <= common([everyone[x] for x in group])
            order = tree.group(request)
            assert sorted(order) == sorted(set(group) & set(truth.waiting))
            likeness = [common([text, everyone[other]]) for other in order]
            assert (order[0], likeness) == (request, sorted(likeness, reverse=True))

    for request in truth.waiting | truth.running:
        tree.remove(request)
    assert (tree._root.children, tree._root.heap, tree._frontier) == ({}, [], set())


def apply(tree, truth, name, index):
    pools = {"preempt": truth.running, "remove": truth.waiting | truth.running}
    if not (pool := list(pools.get(name, truth.waiting))):
        return
    request = tree.find_best() if name == "best" else pool[index % len(pool)]
    if name == "remove":
        tree.remove(request)
        (truth.waiting if request in truth.waiting else truth.running).pop(request)
    elif name == "preempt":
        tree.put_back(request)
        truth.waiting[request] = truth.running.pop(request)
    else:
        tree.add(request)
        truth.running[request] = truth.waiting.pop(request)
