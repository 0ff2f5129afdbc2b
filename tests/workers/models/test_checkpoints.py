"""A checkpoint gives transformers' answers, or is refused by the name of what would change them."""

import contextlib
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    modeling_rope_utils,
)

from volery.common.hub import find_model
from volery.common.text.tokenizer import load_tokenizer
from volery.workers import SetupError
from volery.workers.models.config import parse_config, read_config

from support.checkpoints import edit_json, edit_tensors, write_json, write_modules
from support.encoders import saved_encoder
from support.engines import greedy, ids, load
from support.models import BOS, FAMILIES, REAL_MODEL, TINY, random_model, save
from support.oracle import logits_of
from support.pipelines import assert_same, data_file, eager, write

QWEN3 = TINY | FAMILIES["qwen3"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def copy(family, tmp_path):
    return lambda name: shutil.copytree(family(name)[1], tmp_path / "models")


def from_pretrained(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logprobs(model, folder, **settings):
    prompt = ids(60)
    (output,) = load(folder, **settings).generate([prompt], greedy(1, prompt_logprobs=0))
    table = logits_of(model, prompt).log_softmax(-1)
    expected = [table[i, token].item() for i, token in enumerate(prompt[1:])]
    assert [x.logprob for x in output.prompt_logprobs[1:]] == pytest.approx(expected, abs=3e-4)


def renamed(change):
    return lambda tensors: {change(name): x for name, x in tensors.items()}


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x | {HEAD: x[EMBEDDING].flip(0)},
        lambda x: x | {HEAD: x[EMBEDDING]},
        renamed(lambda name: HEAD if name == EMBEDDING else name),
        renamed(lambda name: f"model.{name}"),
        renamed(lambda name: name.removeprefix("model.")),
        lambda x: {name: tensor.double() for name, tensor in x.items()},
        lambda x: {name: t.half() if "q_proj" in name else t.bfloat16() for name, t in x.items()},
        lambda x: {name: tensor.to(torch.float8_e4m3fn) for name, tensor in x.items()},
        lambda x: x | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)},
        lambda x: x | {"v_head.summary.weight": torch.ones(1, 48)},
    ],
)
def test_stored_tensors_are_used_as_transformers_uses_them(copy, change):
    edit_tensors(folder := copy("llama3"), change)
    assert_same_logprobs(from_pretrained(folder), folder)


@pytest.mark.parametrize(
    "name_of",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}".replace("q_proj.", "q_proj.base_layer."),
        lambda name: re.sub(r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module.", name),
    ],
)
def test_the_wrappers_of_training_may_stay_in_the_names(family, copy, name_of):
    edit_tensors(folder := copy("qwen2"), renamed(name_of))
    assert_same_logprobs(family("qwen2")[0], folder)


def test_the_weights_may_be_in_any_files_that_the_checkpoint_names(family, copy):
    tensors = load_file((folder := copy("qwen2")) / "model.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "parts").mkdir()
    places = {name: f"parts/{len(name) % 2}.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({x: tensors[x] for x in tensors if places[x] == file}, folder / file)
    write_json(folder / "own.safetensors.index.json", {"metadata": {}, "weight_map": places})
    edit_json(folder / "config.json", transformers_weights="own.safetensors.index.json")
    assert_same_logprobs(family("qwen2")[0], folder)


def test_a_model_with_no_stored_head_embeds_but_does_not_generate(family, copy, tmp_path):
    edit_tensors(folder := copy("qwen3"), lambda x: {k: v for k, v in x.items() if k != HEAD})
    nodes = {
        "text": {"kind": "template", "text": "{query}", "max_tokens": 9},
        "vector": {"kind": "embed", "prompt": "text", "normalize": False},
    }
    pipeline = eager(write(tmp_path, nodes, {"vector": "vector"}, {"query": "text"}), folder)
    expected = family("qwen3")[0].model(torch.tensor([[BOS, *b"owl"]]))[0][0, -1]
    assert_same(pipeline.run(query="owl")["vector"], expected)
    with pytest.raises(SetupError, match=r"no lm_head\.weight cannot generate"):
        load(folder)


def with_tensor(name, *shape):
    return lambda folder: edit_tensors(folder, lambda x: x | {name: torch.ones(shape)})


def with_keys(file, **values):
    return lambda folder: edit_json(folder / file, **values)


def with_line_added(folder):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace("{", '{"rms_norm_eps": 0.1,', 1))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (with_tensor("linear.weight", 8, 48), "linear.weight"),
        (with_tensor("lm_head.bias", 320), "lm_head.bias"),
        (with_tensor("model.layers.0.self_attn.q_proj.bias", 96), "q_proj.bias"),
        (with_tensor("model.layers.2.input_layernorm.weight", 48), "layers.2.input_layernorm"),
        (with_tensor("model.layers.0.mlp.up_proj.lora_A.weight", 2, 48), "lora_A"),
        (with_tensor("norm.weight", 48), "model.norm.weight .* and norm.weight .* differ"),
        (lambda f: write_json(f / "adapter_config.json", {"r": 8}), "adapter_config.json"),
        (lambda f: write_modules(f, Pooling={}, LSTM={}), "LSTM module"),
        (lambda f: write_json(f / "modules.json", [{"type": "own.Pooling", "path": ""}]), "own"),
        (lambda f: write_json(f / "sentence_bert_config.json", {"config_args": {"a": 1}}), "args"),
        (with_keys("config.json", use_bidirectional_attention=True), "use_bidirectional"),
        (with_keys("config.json", auto_map={"AutoModel": "own.Model"}), "auto_map"),
        (with_keys("config.json", rope_scaling={"type": "dynamic", "factor": 2}), "dynamic"),
        (with_keys("tokenizer_config.json", auto_map={"AutoTokenizer": ["a.B", None]}), "auto_map"),
        (with_keys("generation_config.json", suppress_tokens=[5]), "suppress_tokens"),
        (with_line_added, "rms_norm_eps twice"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name_unless_allowed(
    family, copy, caplog, change, named
):
    change(folder := copy("qwen3"))
    with pytest.raises(SetupError, match=f"{named}.*--allow-unsupported"):
        load(folder)
    assert_same_logprobs(family("qwen3")[0], folder, allow_unsupported=True)
    assert re.search(f"MAY BE WRONG.*{named}", caplog.text)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"qk_norm": False}, "qk_norm"),
        ({"rotary_pct": 0.25}, "rotary_pct"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 2}}, "extrapolation_factor"),
        ({"rope_parameters": {"rope_dim": 8}}, "rope_dim"),
        ({"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        (
            {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 1e6}},
            r"rope_parameters\.rope_theta 1000000.0 and rope_theta 10000",
        ),
        ({"rope_scaling": YARN | {"type": "linear"}}, r"\.rope_type 'yarn' and rope_scaling\.type"),
        (
            {"rope_scaling": YARN, "rope_parameters": YARN | {"factor": 2}},
            r"scaling\.factor .*ters\.factor",
        ),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 64}, "both original_max"),
        ({"rope_scaling": YARN | {"attn_factor": 0.9, "attention_factor": 1.2}}, "both attention_"),
        (
            {
                "architectures": ["Qwen3ForSequenceClassification"],
                "id2label": {"0": "a"},
                "num_labels": 2,
            },
            "id2label, but num_labels",
        ),
    ],
)
def test_a_key_that_would_change_answers_or_contradicts_another_is_named(change, named):
    with pytest.raises(SetupError, match=named):
        parse_config(QWEN3 | change)


def test_keys_that_change_nothing_are_ignored():
    extras = {"unsloth_version": "1", "self": 1, "to_dict": 2, "is_llama_config": True}
    neutral = {"use_bidirectional_attention": False, "logit_scale": 1.0, "auto_map": None}
    assert parse_config(QWEN3 | extras | neutral) == parse_config(QWEN3)
    assert parse_config(
        QWEN3 | {"model_type": "llama", "architectures": ["LLaMAForCausalLM"]}
    ).generates


@pytest.mark.parametrize(
    "name", ["Llama-3.2-1B", "Qwen2.5-0.5B-Instruct", "Qwen3-0.6B", "Qwen3-Reranker-0.6B"]
)
def test_published_configs_are_accepted(name):
    values = json.loads(data_file(f"models/{name}.config.json").read_text())
    assert parse_config(values).ropes[""]["rope_theta"] == values["rope_theta"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2.0}),
        (
            {
                "rope_scaling": {"type": "yarn", "factor": 4.0},
                "original_max_position_embeddings": 128,
            },
            YARN,
        ),
        ({"rope_scaling": YARN | {"attn_factor": 0.878}}, YARN | {"attention_factor": 0.99972}),
    ],
)
def test_scaling_that_is_added_by_hand_keeps_the_checkpoints_theta(tmp_path, written, meant):
    """0.99972 is YaRN's own gain for a factor of 4, 1 + ln(4) / 10, times 0.878."""
    model = random_model(**FAMILIES["qwen3"], rope_parameters=meant | {"rope_theta": 1e6})
    stored = {"rope_type": "default", "rope_theta": 1e6}
    edit_json(save(model, tmp_path) / "config.json", rope_parameters=stored, **written)
    assert_same_logprobs(model, tmp_path)


def test_a_llamas_sliding_window_is_accepted_only_if_it_covers_the_context(tmp_path):
    model = random_model(model_type="llama", sliding_window=64)
    assert_same_logprobs(model, save(model, tmp_path), max_context=64)
    with pytest.raises(SetupError, match="sliding_window 64"):
        load(tmp_path, max_context=65)


def test_optional_keys_and_files_may_be_missing(copy):
    folder = copy("llama3")
    values = json.loads((folder / "config.json").read_text())
    needed = {*TINY, *FAMILIES["llama3"]} - {"max_position_embeddings", "eos_token_id"}
    write_json(folder / "config.json", {key: values[key] for key in needed})
    for name in ("generation_config.json", "tokenizer_config.json"):
        (folder / name).unlink()
    assert_same_logprobs(from_pretrained(folder), folder)


@contextlib.contextmanager
def noting_reads():
    """Yields the names that are looked up on any configuration, whether or not it has them."""
    names, get = set(), PreTrainedConfig.__getattribute__

    def noting(config, name):
        member = inspect.getattr_static(type(config), name, None)
        is_code = member is not None and name not in get(config, "__dataclass_fields__")
        if not name.startswith("_") and not is_code:
            names.add(name)
        return get(config, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PreTrainedConfig, "__getattribute__", noting)
        yield names


@pytest.mark.parametrize("name", ["bert", "roberta", "xlm-roberta", "modernbert"])
def test_every_key_that_transformers_reads_for_an_encoder_is_classed(tmp_path, name):
    from volery.workers.models import keys

    saved_encoder(tmp_path, name)
    with noting_reads() as read:
        for kind in (AutoModel, AutoModelForSequenceClassification):
            kind.from_pretrained(tmp_path)(torch.tensor([ids(5)]))
    own = read_config(tmp_path).family
    classed = {*keys.HONOURED, *keys.HARMLESS, *keys.NEUTRAL, *keys.ENCODER_NEUTRAL}
    classed |= {*own.own_keys, *own.parsed_keys, *own.neutral_keys}
    assert "hidden_size" in read
    assert read - class_constants() - classed == set()


def class_constants():
    annotations = inspect.get_annotations(PreTrainedConfig)
    return {name for name, kind in annotations.items() if "ClassVar" in str(kind)}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_that_transformers_reads_is_classed(family, name):
    """If a new transformers fails this, see what it does with the key, and add it to keys.py."""
    from volery.workers.models import keys

    folder, prompt = family(name)[1], torch.tensor([ids(5)])
    with noting_reads() as read:
        for kind in (AutoModel, AutoModelForSequenceClassification, AutoModelForCausalLM):
            if type(family(name)[0].config) in kind._model_mapping:
                (model := kind.from_pretrained(folder))(prompt)
        model.generate(prompt, max_new_tokens=2)
    assert {"rms_norm_eps", "is_causal"} <= read  # one that it has, and one that it lacks
    of_generation = model.generation_config.to_dict().keys()
    own = read_config(folder).family
    classed = {*keys.HONOURED, *keys.HARMLESS, *keys.NEUTRAL, *own.own_keys, *own.parsed_keys}
    assert read - class_constants() - of_generation - classed == set()

    source = Path(modeling_rope_utils.__file__).read_text()
    in_rope = {*re.findall(r'rope_parameters\w*(?:\[|\.get\()"(\w+)"', source)}
    in_rope |= modeling_rope_utils.RopeParameters.__annotations__.keys()
    assert in_rope - {*keys.ROPE_HONOURED, *keys.ROPE_HARMLESS, *keys.ROPE_NEUTRAL} == set()


@pytest.mark.parametrize(
    ("model_type", "label"),
    [("qwen2", "GPT2Tokenizer"), ("qwen3", "Qwen2Tokenizer"), ("llama", "LlamaTokenizerFast")],
)
def test_the_ids_are_those_of_the_tokenizers_file(tmp_path, model_type, label):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_model(REAL_MODEL, weights=False) / name, tmp_path / name)
    edit_json(tmp_path / "config.json", model_type=model_type)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=label)
    text = "Cafe\u0301 isn'T open:\n\n  (see #12345)... <|im_end|>"
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert load_tokenizer(tmp_path).encode(text) == expected


def test_files_that_were_saved_on_windows_mean_the_same(tiny, copy):
    for file in (folder := copy("llama3")).iterdir():
        if file.suffix in (".json", ".jinja"):
            file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert_same_logprobs(tiny[0], folder)
    assert load_tokenizer(folder).chat_template == load_tokenizer(tiny[1]).chat_template
