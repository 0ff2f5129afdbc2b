"""Grammars with no model: random schemas and patterns, and answers drawn from the masks."""

import functools
import json

from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.request import ReplyForm, Request
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.grammar import Grammars
from volery.workers.engine.grammar.matcher import compute_masks

END, OPEN_CALL, CLOSE_CALL = 256, 257, 258
PIECES = [bytes([x]) for x in range(256)] + [b"", b"", b"", b'"}', b'", "', b"true", b"12"]
_NAMES = {END: "<|eos|>", OPEN_CALL: "<tool_call>", CLOSE_CALL: "</tool_call>"}
_CLOSERS = [END, *b'"]}']


def new_grammars(special_markers=True):
    special = _NAMES if special_markers else {END: _NAMES[END]}
    return Grammars(Vocabulary(PIECES, special, []), [END])


shared_grammars = functools.cache(new_grammars)


def request(form=None, prefill="", **params):
    form = (form or ReplyForm())._replace(prefill=prefill)
    return Request("r", [1], SamplingParams(**params), form=form)


def allowed(matcher):
    bits = int.from_bytes(compute_masks([matcher])[0], "little")
    return [token for token in range(len(PIECES)) if bits >> token & 1]


def draw(start, random, length=200):
    """A random answer, or None if it does not end by itself."""
    matcher, text = start.deep_copy(), b""
    for _ in range(length):
        tokens = allowed(matcher)
        if matcher.is_error():
            return None
        closers = [x for x in _CLOSERS if x in tokens]
        token = random.choice(closers if closers and random.random() < 0.3 else tokens)
        if token == END:
            return text.decode()
        matcher.consume_token(token)
        text += PIECES[token] or _NAMES[token].encode()
    return None


def takes(start, text):
    """Whether the text is a whole answer."""
    matcher = start.deep_copy()
    for token in [*text.encode(), END]:
        if token not in allowed(matcher):
            return False
        matcher.consume_token(token)
    return True


def ref_chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    chain = {"$defs": links | {str(length): {"type": "null"}}, "$ref": "#/$defs/0"}
    return json.dumps(chain, separators=(",", ":"))


TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
VALUES = [None, True, False, 0, 1, 2.5, -3, "", "a", "ab", 'é"', [], [1], {"a": 1}]
KEYS = ["a", "b", "kind"]


def random_schema(random, depth=3):
    """Of any keywords, in any mixture. Its `$ref`s point into `random_document`'s table."""
    if random.random() < 0.08:
        return random.random() < 0.7

    def inner():
        return random_schema(random, depth - 1)

    def some(values, most=3):
        return random.sample(values, random.randint(1, most))

    def several():
        return [inner() for _ in range(random.randint(1, 3))]

    def count():
        return random.randint(0, 3)

    leaves = {
        "type": lambda: random.choice([random.choice(TYPES), some(TYPES)]),
        "enum": lambda: some(VALUES),
        "const": lambda: random.choice(VALUES),
        "required": lambda: some(KEYS, 2),
        "pattern": lambda: random.choice(["^a", "b$", "^[ab]{2}$", "^(?=.*a)[ab]+$"]),
        "format": lambda: random.choice(["path", "date", "int32"]),
        "uniqueItems": lambda: random.random() < 0.5,
        "multipleOf": lambda: random.choice([2, 0.5]),
        "dependentRequired": lambda: {random.choice(KEYS): some(KEYS, 2)},
        "nullable": lambda: True,
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], count),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], count),
        **dict.fromkeys(["minProperties", "maxProperties"], count),
    }
    branches = {
        "properties": lambda: {key: inner() for key in some(KEYS)},
        "patternProperties": lambda: {"^k": inner()},
        "dependentSchemas": lambda: {random.choice(KEYS): inner()},
        "$ref": lambda: random.choice(["#/$defs/leaf", "#/$defs/list"]),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["not", "if", "then", "else", "items", "propertyNames"], inner),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], inner),
        **dict.fromkeys(["contains", "unevaluatedItems"], inner),
    }
    schema = {key: leaves[key]() for key in some([*leaves, "type", "type", "enum"], 2)}
    if depth:
        common = ["properties", "oneOf", "not", "if", "then"]
        schema |= {key: branches[key]() for key in some([*branches, *common], 2)}
    return schema


def random_document(random):
    nested = {"type": "array", "items": {"$ref": "#/$defs/list"}}
    table = {"leaf": random_schema(random, 0), "list": nested}
    return {"allOf": [random_schema(random, random.randint(1, 2))], "$defs": table}


def random_pattern(random, depth=3):
    """One that Python and llguidance read alike."""
    if not depth or random.random() < 0.2:
        return random.choice(["a", "b", "é", "[a-c]", "[^a]", ".", r"\.", "/", r"\n", '"', ""])
    one, other = (random_pattern(random, depth - 1) for _ in range(2))
    repeat = random.choice(["?", "*", "+", "{2}", "{0,3}", "{1000}"])
    return random.choice([one + other, f"(?:{one}|{other})", f"(?:{one}){repeat}"])
