"""Encoders and `nearest` in their compiled form, against their eager form."""

from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from volery.workers import Pipeline

from support.encoders import saved_encoder
from support.engines import options
from support.pipelines import TEXT, WORDS, assert_same, eager, run_together

# One layer of ModernBERT has RoPE, a window, the gated GELU and the pooled rows.
SEARCH = """
name: search
inputs:
  query: text
  least: text
catalogues: {words: words.txt}
nodes:
  ask: {kind: template, text: "{query}", max_tokens: 60}
  meaning: {kind: embed, prompt: ask, model: ./bert}
  found:
    {kind: nearest, catalogue: words, vector: meaning, text: "{item}", k: 4, where: item >= least}
  pairs: {kind: template, text: "{query}[SEP]{found.items}", max_tokens: 70}
  score: {kind: score, prompt: pairs, model: ./modern, head: classifier, output: logit}
outputs: {meaning: meaning, items: found.items, near: found.scores, scores: score}
"""
REQUEST = st.fixed_dictionaries({"query": TEXT, "least": st.sampled_from(["", "owl", "wren", "z"])})


def test_compiled_agrees_with_eager_in_any_packing(tmp_path):
    saved_encoder(tmp_path / "bert", "bert")
    one_layer = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "num_labels": 1}
    saved_encoder(
        tmp_path / "modern", "modernbert", AutoModelForSequenceClassification, **one_layer
    )
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    (file := tmp_path / "search.yaml").write_text(SEARCH)
    compiled, oracle = Pipeline.load(file, None, options()), eager(file, None)
    assert compiled.state.form == "compiled", compiled.state.build

    @settings(max_examples=30)
    @given(st.lists(REQUEST, min_size=1, max_size=9))
    def check(requests):
        assert_same(run_together(compiled, requests), [oracle.run(**x) for x in requests])

    check()
