"""Strategies for input that is nearly right."""

import copy

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

texts = st.text(max_size=6) | st.sampled_from(
    ["<|eos|>", "{{ 1 }}", "{", "{}", "\0", "user", "(a|b)*"]
)
numbers = st.floats() | st.sampled_from([0.5, 1.0, 1e-40])
edges = st.sampled_from([-1, 0, 1, 2, 319, 320, 2**31 - 1, -(2**31)])
junk = st.recursive(
    st.none() | st.booleans() | edges | st.just(2**63) | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def _paths(value):
    yield ()
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from ((key, *rest) for rest in _paths(value[key]))


@st.composite
def damaged(draw, good, junk=junk):
    """A copy of nested lists and dicts, with junk in one place."""
    root = holder = [copy.deepcopy(good)]
    *path, last = 0, *draw(st.sampled_from(list(_paths(good))[1:]))
    for key in path:
        holder = holder[key]
    holder[last] = draw(junk)
    return root[0]


def messages(descriptor, depth=3):
    """Keyword arguments that set a field or two of a protobuf message."""

    def single(field):
        if field.message_type:
            return messages(field.message_type, depth - 1) if depth else st.just({})
        kinds = {
            Field.TYPE_STRING: texts,
            Field.TYPE_BOOL: st.booleans(),
            Field.TYPE_DOUBLE: numbers,
        }
        return kinds.get(field.type, edges)

    def whole(field):
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, value = map(single, field.message_type.fields)
            keys = (
                st.sampled_from(["query", "documents", "priors", "x"])
                if field.name == "inputs"
                else key
            )
            return st.dictionaries(keys, value, max_size=2)
        return st.lists(single(field), max_size=3) if field.is_repeated else single(field)

    fields = [x for x in descriptor.fields for _ in range(6 if x.message_type else 1)]
    pairs = st.sampled_from(fields).flatmap(lambda x: st.tuples(st.just(x.name), whole(x)))
    return st.lists(pairs, min_size=1, max_size=2).map(dict)
