"""A node's LoRA adapter, against peft."""

import pytest
import torch

from volery.workers import Pipeline, SetupError

from support.adapters import saved_adapter
from support.encoders import saved_encoder
from support.engines import options
from support.models import BOS
from support.oracle import assert_greedy, logits_of
from support.pipelines import LABELS, assert_same, eager

TUNED = """
name: tuned
inputs: {query: text}
nodes:
  ask: {kind: template, text: "Over one block of text. {query}", max_tokens: 60}
  plain: {kind: score, prompt: ask, labels: [y, n]}
  tuned: {kind: score, prompt: ask, labels: [y, n], adapter: ./adapter}
  beams: {kind: beam, prompt: ask, width: 1, steps: 4, ignore_eos: true, adapter: ./adapter}
outputs: {plain: plain, tuned: tuned, beams: beams.token_ids}
"""
EMBEDDING = """
name: embedding
inputs: {text: text}
nodes:
  ask: {kind: template, text: "{text}", max_tokens: 60}
  vector: {kind: embed, prompt: ask, pooling: mean, normalize: false, adapter: ./adapter}
outputs: {vector: vector}
"""


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nodes_with_and_without_it_share_a_model(tiny, tmp_path, compiled):
    model, folder = tiny
    adapted, _ = saved_adapter(model, tmp_path / "adapter", rank_pattern={"1.mlp.up_proj": 9})
    (file := tmp_path / "tuned.yaml").write_text(TUNED)
    pipeline = Pipeline.load(file, folder, options(), compiled=compiled)
    result, prompt = pipeline.run(query="why"), [BOS, *b"Over one block of text. why"]
    for name, each in (("plain", model), ("tuned", adapted)):
        assert_same(result[name], logits_of(each, prompt)[-1, LABELS].softmax(0)[0].item())
    assert_greedy(adapted, prompt, result["beams"][0], 300)
    assert pipeline.state.form == ("compiled" if compiled else "eager")


@pytest.mark.parametrize("name", ["bert", "modernbert"])
@torch.no_grad()
def test_an_encoder_embeds_as_in_peft(tmp_path, name):
    model, tokenizer = saved_encoder(tmp_path / "base", name)
    adapted, _ = saved_adapter(model, tmp_path / "adapter")
    (file := tmp_path / "embedding.yaml").write_text(EMBEDDING)
    states = adapted(**tokenizer("an owl", return_tensors="pt")).last_hidden_state[0]
    assert_same(
        eager(file, tmp_path / "base").run(text="an owl")["vector"], states.mean(0).tolist()
    )


@pytest.mark.parametrize(
    ("top", "cause"),
    [("", "nodes.tuned.adapter: .* is not a folder"), ("precision: fp8", "cannot be combined")],
)
def test_a_fault_names_its_node(tiny, tmp_path, top, cause):
    (file := tmp_path / "tuned.yaml").write_text(TUNED + top)
    with pytest.raises(SetupError, match=cause):
        eager(file, tiny[1])
