"""The `formula`, `filter` and `python` nodes, and the expressions that are refused."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.common.pipelines.files import read_pipelines
from volery.workers import GenerationFailed, InvalidRequest, SetupError

from support.pipelines import assert_same, eager, run_together, write

INPUTS = {
    "names": {"type": "texts", "max_items": 5},
    "prices": {"type": "numbers", "each": "names"},
    "most": "number",
    "wanted": {"type": "texts", "max_items": 5},
}
REQUEST = {"names": ["owl", "wren", "", "é"], "prices": [3, 0, -1.5, 8], "most": 3, "wanted": ["é"]}
FUNCTIONS = {"min": min, "max": max, "abs": abs, "contains": lambda x, y: y in x}

TEXT = st.sampled_from(["names", "'owl'", "''", "'w'", "('a' if prices > 0 else names)"])
OF_TEXTS = st.one_of(
    st.builds("({} {} {})".format, TEXT, st.sampled_from(["==", "!=", "<", ">="]), TEXT),
    st.builds(
        "({} {})".format, TEXT, st.sampled_from(["in wanted", "not in ['owl', '']", "in []"])
    ),
    st.builds("contains({}, {})".format, TEXT, TEXT),
)
FORMS = [
    *("({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} / (1 + abs({1})))", "(-{0})", "({0} % 2)"),
    *("({0} < {1} <= {2})", "({0} == {1})", "(not {0})", "({0} if {1} else {2})", "({0} // 2)"),
    *("({0} > 0 and {1} > 0 or {2} > 0)", "min({0}, {1})", "max({0}, {1})", "({0} in (0, -1.5))"),
]
NUMBER = st.recursive(
    st.sampled_from(["prices", "most", "2", "0.5", "True"]) | OF_TEXTS,
    lambda x: st.builds(str.format, st.sampled_from(FORMS), x, x, x),
    max_leaves=9,
)


def pipeline_of(folder, node, **outputs):
    return write(folder, {"it": node}, {x: x for x in INPUTS} | (outputs or {"it": "it"}), INPUTS)


def formula(folder, text):
    return eager(pipeline_of(folder, {"kind": "formula", "expression": text}), None)


@settings(max_examples=150)
@given(NUMBER)
def test_a_formula_gives_what_python_gives(tmp_path, text):
    rows = zip(REQUEST["names"], REQUEST["prices"], strict=True)
    expected = [float(eval(text, REQUEST | FUNCTIONS | {"names": x, "prices": y})) for x, y in rows]
    assert_same(formula(tmp_path, f"0 * prices + {text}").run(**REQUEST)["it"], expected, 1e-9)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("log1p(most) + sqrt(4) * exp(0) - log(1)", math.log(4) + 2),
        ("round(sigmoid(most), 2) + 2 ** -1 + true", 2.45),
        ("'dear' if prices >\n  most else names", ["owl", "wren", "", "dear"]),
    ],
)
def test_functions_and_texts(tmp_path, text, expected):
    assert_same(formula(tmp_path, text).run(**REQUEST)["it"], expected)


def test_a_formula_that_has_no_finite_result_names_the_entry(tmp_path):
    with pytest.raises(InvalidRequest, match="it: gives inf for entry 1"):
        formula(tmp_path, "1 / prices").run(**REQUEST)
    with pytest.raises(InvalidRequest, match="it: gives inf"):
        formula(tmp_path, "9 ** 9 ** 9 ** most").run(**REQUEST)


def test_a_filter_keeps_the_order_and_may_keep_nothing(tmp_path):
    nodes = {
        "it": {"kind": "filter", "where": "prices <= most and names not in wanted"},
        "best": {"kind": "top_k", "scores": "it.prices", "k": 2, "carry": {"names": "it.names"}},
    }
    nodes["it"]["carry"] = {"names": "names", "prices": "prices"}
    pipeline = eager(
        write(tmp_path, nodes, {"at": "it.indices", "best": "best.names"}, INPUTS), None
    )
    assert run_together(pipeline, [REQUEST | {"wanted": ["wren"]}, REQUEST | {"most": -9}]) == [
        {"at": [0, 2], "best": ["owl", ""]},
        {"at": [], "best": []},
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("__import__('os').getcwd()", "is not allowed"),
        ("open('x')", "no function is called open"),
        ("names.__class__.__name__", "one dot at most"),
        ("names[0] == 'a'", "is not allowed"),
        ("[x for x in names]", "no input or node is called x"),
        ("(lambda: 1)()", "is not allowed"),
        ("most = 3", "is not an expression"),
        ("prices > 1 && most", "is not an expression"),
        ("price > 1", "did you mean prices"),
        ("names == 3", "`3` is a number, where text should be"),
        ("names * 9", "`names` is text, where a number should be"),
        ("prices in most", "is no list"),
        ("names == wanted", "do not match entry by entry"),
        ("min(most)", "takes 2 argument"),
        ("most < 1e99", "is not allowed"),
        ("-" * 200 + "most", "over 100 operations deep"),
        ("most+" * 900 + "1", "over 4,000 characters"),
    ],
)
def test_what_is_no_safe_expression_is_refused_at_load(tmp_path, text, problem):
    with pytest.raises(SetupError, match=f"nodes.it.expression: .*{problem}"):
        read_pipelines([pipeline_of(tmp_path, {"kind": "formula", "expression": text})])


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("prize < most", "no field, input or node is called prize; did you mean price"),
        ("price < prices", "prices is a list"),
        ("names == 'a'", "both a field and a value"),
        ("price > q", "both a field and a value"),
        ("item", "must be a condition"),
        ("'a' in item", "use contains"),
    ],
)
def test_a_where_is_checked_against_the_catalogue(tmp_path, where, problem):
    node = {
        "kind": "nearest",
        "catalogue": "c",
        "vector": "q",
        "field": "v",
        "k": 1,
        "where": where,
    }
    fields = {"price": "number", "names": "text", "v": "vector", "q": "vector"}
    declared, inputs = {"c": {"file": "c.csv", "fields": fields}}, INPUTS | {"q": "vector"}
    with pytest.raises(SetupError, match=f"nodes.it.where: .*{problem}"):
        read_pipelines(
            [write(tmp_path, {"it": node}, {"it": "it.items"}, inputs, catalogues=declared)]
        )


RULES = """
from __future__ import annotations
from collections.abc import Sequence
from dataclasses import dataclass

@dataclass
class Unused:
    size: int

def boost(names: Sequence[str], most: float, power: int = 2) -> list[float]:
    if most < 0:
        raise ValueError("most is negative")
    result = [len(x) ** power / most for x in names][: int(most)]
    names.clear()
    return result

def lazy(names: list[str], most: float) -> list[float]:
    return (1 / len(x) for x in names)

def untyped(names, most) -> list[float]: ...
"""


def python(folder, **keys):
    (folder / "rules.py").write_text(RULES)
    node = {"kind": "python", "function": "rules.py:boost", "returns": "numbers", "each": "names"}
    node["arguments"] = {"names": "names", "most": "most"}
    return eager(pipeline_of(folder, node | keys), None)


def test_a_python_node_calls_its_function_and_fails_only_the_request_at_fault(tmp_path):
    pipeline = python(tmp_path)
    result = pipeline.run(**REQUEST | {"most": 4})
    assert (result["it"], result["names"]) == ([2.25, 4, 0, 0.25], REQUEST["names"])
    for most, kind, message in [
        (-1, InvalidRequest, "it: most is negative"),
        (0, GenerationFailed, "node it raised ZeroDivisionError"),
        (2, GenerationFailed, "its result has 2 entries, and names has 4"),
    ]:
        with pytest.raises(kind, match=message):
            pipeline.run(**REQUEST | {"most": most})
    with pytest.raises(GenerationFailed, match="node it raised ZeroDivisionError"):
        python(tmp_path, function="rules.py:lazy").run(**REQUEST)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"function": "rules.py:untyped"}, r"must annotate names as list\[str\]"),
        ({"returns": "texts"}, r"must annotate its result as list\[str\]"),
        ({"arguments": {"names": "names"}}, "missing a required argument: 'most'"),
        ({"function": "rules.py:absent"}, "cannot load rules.py:absent"),
        ({"function": "no.such.module:f"}, "ModuleNotFoundError"),
        ({"function": "boost"}, "must be MODULE:NAME"),
        ({"each": None}, "needs either max_items or each"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_load(tmp_path, keys, problem):
    with pytest.raises(SetupError, match=problem):
        python(tmp_path, **keys)
