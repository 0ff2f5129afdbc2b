"""`vllm serve`'s command lines and config files, with only the first word changed."""

import argparse
import contextlib
import hashlib
import json
import logging
import re
import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.cluster.flags import Parser, add_flags, settings_from_flags, vllm, without_keys
from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError

from support.junk import junk
from support.paths import ROOT, TESTS

add_flags(PARSER := Parser())
A, B = (hashlib.sha256(key).hexdigest() for key in (b"token-abc123", b"second=key"))


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def parse(line):
    return settings_from_flags(PARSER.parse_args(shlex.split(line)))


@pytest.fixture
def with_file(tmp_path):
    def run(text, line=""):
        (tmp_path / "config.yaml").write_text(text)
        return parse(f"{line} --config {tmp_path / 'config.yaml'}")

    return run


# As vLLM 0.36's docs have them.
DOCUMENTED = {
    "vllm serve NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123": {
        "api_key_digests": (A,)
    },
    "vllm serve Qwen/Qwen3.6-27B --port 8000 --tensor-parallel-size 8 --max-model-len 262144 "
    "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder": {
        "tensor_parallel": 8,
        "max_context": 262144,
        "reasoning": "think",
        "tool_format": "qwen-xml",
    },
    "vllm serve openai/gpt-oss-120b --served-model-name my-model --enable-auto-tool-choice "
    "--tool-call-parser openai": {"served_model_name": "my-model", "tool_format": "harmony"},
    "vllm serve meta-llama/Llama-3.1-8B-Instruct --enable-auto-tool-choice --tool-call-parser "
    "llama3_json --chat-template examples/tool_chat_template_llama3.1_json.jinja": {
        "tool_format": "llama",
        "chat_template": "examples/tool_chat_template_llama3.1_json.jinja",
    },
    "vllm serve Qwen/Qwen3-4B-Thinking-2507 --host 0.0.0.0 --port 8000 --seed 42 -tp 1 "
    "--max-model-len 2048 --speculative-config "
    """'{"model": "Qwen/Qwen3-0.6B", "num_speculative_tokens": 5, "method": "draft_model"}'""": {
        "host": "0.0.0.0",
        "max_context": 2048,
        "speculate": "Qwen/Qwen3-0.6B",
    },
    "vllm serve meta-llama/Llama-3.2-3B-Instruct --enable-lora "
    "--lora-modules sql-lora=jeeejeee/llama32-3b-text2sql-spider": {
        "lora": ("sql-lora=jeeejeee/llama32-3b-text2sql-spider",),
        "max_loras": 8,
    },
    "vllm serve meta-llama/Llama-3.1-405B-Instruct --port 8080 --tensor-parallel-size 8": {
        "http_port": 8080,
        "tensor_parallel": 8,
    },
}


@pytest.mark.parametrize(("line", "meant"), DOCUMENTED.items())
def test_a_line_from_vllms_docs_gives_the_settings_that_it_means(line, meant, monkeypatch):
    from volery.cluster import cli
    from volery.cluster.commands import serve

    found = []
    monkeypatch.setattr(serve, "_serve", lambda args: found.append(settings_from_flags(args)))
    assert cli.main(words := shlex.split(line)[1:]) == 0
    assert found == [Settings(model=words[1], **meant)]


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--max-model-len 32k", {"max_context": 32_000}),
        ("--max_model_len=32K", {"max_context": 32_768}),
        ("--max-model-len 32.3k --max-context 32300", {"max_context": 32_300}),
        ("--max-model-len -1", {}),
        ("--max-model-len 9 --max-model-len auto", {}),
        ("--max-num-seqs 7 --max_running 07", {"max_running": 7}),
        ("--max-num-batched-tokens 2K", {"max_step_tokens": 2048}),
        ("--gpu-memory-utilization 0.85", {"memory_fraction": 0.85}),
        ("-tp=2 -dp 3 -pp 1", {"tensor_parallel": 2, "workers": 3}),
        ("--dtype half", {"dtype": "float16"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_dtype": "int8"}),
        ("-q fp8", {"quantization": "fp8"}),
        ("--quantization awq_marlin -O3 -cc.pass_config.fuse=False", {}),
        ("--enforce-eager --no-async-scheduling", {"cuda_graphs": False, "overlap": False}),
        ("--no-enforce-eager --model m", {}),
        ("--generation-config auto", {"model_sampling_defaults": True}),
        ("--runner pooling", {"task": "pooling"}),
        ("--runner pooling --convert embed", {"task": "embed"}),
        ("--runner pooling --task score", {"task": "rerank"}),
        ("--served_model_name a b", {"served_model_name": ("a", "b")}),
        ("--api-key token-abc123 second=key", {"api_key_digests": (A, B)}),
        (f"--api-key-digests {A} --api-key=second=key", {"api_key_digests": (A, B)}),
        ("--enable-lora --max-loras 2", {"max_loras": 2}),
        (
            """--lora a=x --lora-modules b=y '{"name": "c", "path": "z,=", "other": 1}'""",
            {"lora": ("a=x", "b=y", "c=z,=")},
        ),
        ("--speculative-config.method ngram -sc.prompt_lookup_max 4", {"speculate": "suffix"}),
        ("--spec-model org/small_1 --spec-tokens 3", {"speculate": "org/small_1"}),
        ("""--speculative-config '{"method": "mtp", "model": "head"}'""", {}),
        ("--ssl-certfile c --ssl-keyfile k --ssl-ca-certs a", {"tls_cert": "c", "tls_key": "k"}),
        (
            "--ssl-certfile c --ssl-keyfile k --ssl-ca-certs a --ssl-cert-reqs 2",
            {"tls_cert": "c", "tls_key": "k", "tls_client_ca": "a"},
        ),
    ],
)
def test_a_flag_gives_its_setting(flags, meant):
    assert parse(f"m {flags}") == Settings(model="m", **meant)


@pytest.mark.parametrize(
    "line",
    [
        "--port 9 --trust-remote-code m --served-model-name a",
        "--served-model-name a m --port 9",
        "--served-model-name a --port 9 m",
        "--served-model-name a --port 9 --model m",
        "--port 9 --served-model-name a -- m",
    ],
)
def test_the_model_may_stand_anywhere(line):
    assert parse(line) == Settings(model="m", served_model_name="a", http_port=9)


def test_a_flag_with_no_effect_or_another_one_says_so_in_a_line(caplog):
    with caplog.at_level(logging.INFO, "volery"):
        parse("m --port 1 --trust-remote-code --enable-prefix-caching --kv-cache-dtype fp8")
    assert [x.partition(":")[0].partition(",")[0] for x in caplog.messages] == [
        "--trust-remote-code has no effect",
        "--enable-prefix-caching has no effect",
        "--kv-cache-dtype is taken as int8",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--port 1 --http-port 2", "--http-port and --port disagree"),
        ("--enforce-eager --cuda-graphs", "--cuda-graphs and --enforce-eager disagree"),
        ("--max-model-len auto --max-context 9", "--max-context and --max-model-len disagree"),
        ("--model other", "MODEL and --model disagree"),
        ("--max-model-len 1.5K", "--max-model-len: must be a number"),
        ("--no-enable-prefix-caching", "--no-enable-prefix-caching: .*cache_salt.*from-vllm.md"),
        ("--hf-overrides.rope_theta 5", "--hf-overrides: .*config.json"),
        ("-pp 2", "--pipeline-parallel-size: only --tensor-parallel-size"),
        ("--load-format dummy", "--load-format: 'dummy' is not supported"),
        ("--tool-call-parser pythonic", "'pythonic' is not supported.*--tool-format"),
        ("--kv-cache-dtype nvfp4", "the smallest here is int8"),
        ("--speculative-config {", "--speculative-config: is not valid JSON"),
        ("""--lora-modules '{"name": "a"}'""", "needs a name and a path"),
        ("--ssl-ca-certs a --ssl-cert-reqs 1", "need both --ssl-cert-reqs 2"),
        ("--api-key ''", "--api-key: a key must be"),
        ("--api-key SECRETé", "--api-key: a key must be"),
        ("--api-key-digests SECRET", "SHA-256"),
        ("--api-key SECRET --join other", "give --api-key to other"),
        ("--hf-token SECRET", "set HF_TOKEN"),
        ("--served-model-name a a", "different names"),
        ("n --served-model-name a n", "n is served twice"),
    ],
)
def test_a_refusal_names_the_flag_and_shows_no_secret(flags, cause):
    with pytest.raises(SetupError, match=cause) as caught:
        parse(f"m {flags}")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--watermark-config {} --enable-dbo", "no --watermark-config, --enable-dbo.*from-vllm.md"),
        ("--max-model-length 5", "did you mean --max-model-len"),
        ("--port --enforce-eager", "--port needs a value"),
        ("--enforce-eager=false", "takes no value"),
    ],
)
def test_a_flag_that_cannot_be_read_is_a_usage_error(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(f"m {flags}")
    assert re.search(message, capsys.readouterr().err)


def test_every_abbreviation_of_the_first_release_means_what_it_meant():
    surface = TESTS / "compatibility/release_0_1/expected/surface.json"
    flags = [x for x in json.loads(surface.read_text())["volery serve"] if x.startswith("--")]
    first, tried = argparse.ArgumentParser(add_help=False, exit_on_error=False), 0
    for flag in flags:
        first.add_argument(flag, action="store_true")
    for flag in set(flags) - {"--help"}:
        values = ["1"] * (PARSER._option_string_actions[flag].nargs != 0)
        for short in (flag[:end] for end in range(3, len(flag))):
            if len(first._get_option_tuples(short)) == 1:
                assert PARSER.parse_args([short, *values]) == PARSER.parse_args([flag, *values]), (
                    short
                )
                tried += 1
    assert tried > 400


FILE = """
model: m
port: 6379
api-key: token-abc123
served-model-name: [a, b]
max-model-len: 4K
enforce-eager: true
trust-remote-code: true
enable-sleep-mode: false
hf-overrides:
lora-modules: [{name: x, path: y}]
speculative-config: {method: ngram, num_speculative_tokens: 3}
"""


def test_vllms_config_file_is_read_and_flags_win_in_either_spelling(with_file):
    meant = {"model": "m", "served_model_name": ("a", "b"), "lora": ("x=y",), "speculate": "suffix"}
    more = {"http_port": 6379, "api_key_digests": (A,), "max_context": 4096, "cuda_graphs": False}
    assert with_file(FILE) == Settings(**meant, **more)
    flags = "--http-port 1 --api-key second=key --max-model-len auto --no-enforce-eager"
    assert with_file(FILE, flags) == Settings(**meant, http_port=1, api_key_digests=(B,))
    assert with_file("{model: m, http_port: 1}", "--port 2").http_port == 2


def test_an_entry_of_models_takes_vllms_keys_too(with_file):
    text = "{max-num-seqs: 3, models: [a, {model: b, max-num-seqs: 5, dtype: half}]}"
    assert with_file(text).by_model() == [
        Settings(model="a", max_running=3),
        Settings(model="b", max_running=5, dtype="float16"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{port: 1, http_port: 2}", "port and http_port disagree"),
        ("enforce-eager: perhaps", "enforce_eager: must be true or false"),
        ("enable-prefix-caching: false", "cannot be turned off"),
        ("api-key: []", "a key must be"),
        ("models: [{model: b, api-key: k}]", "of the whole cluster"),
        ("enable-dbo: true", "unknown setting 'enable-dbo'.*from-vllm.md"),
    ],
)
def test_a_fault_in_vllms_file_is_named(with_file, text, cause):
    with pytest.raises(SetupError, match=cause):
        with_file(text, "m")


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(vllm.KEYS), junk, max_size=3))
def test_any_values_of_vllms_keys_give_settings_or_a_clear_error(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "vllm-junk.yaml"
    file.write_text(yaml.safe_dump(values))
    with contextlib.suppress(SetupError):
        assert parse(f"m --config {file}").model == "m"


def test_the_environments_key_counts_unless_the_settings_have_one(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "token-abc123\n")
    assert parse("m").api_key_digests == (A,)
    assert parse("m --api-key second=key").api_key_digests == (B,)


@pytest.mark.parametrize(
    "line",
    ["--api-key SECRET -1SECRET --port 1 m", "--api_key=SECRET= m", "--api-key SECRET -- m"],
)
def test_a_command_line_without_its_keys_means_the_same(line):
    hidden = shlex.join(without_keys(shlex.split(line)))
    assert "SECRET" not in hidden
    assert parse(hidden) == parse(line)


def test_the_page_has_every_alias_and_no_flag_that_does_not_exist():
    from volery.cluster.flags.vllm.aliases import ALIASES

    page = (ROOT / vllm.PAGE).read_text().partition("## Text-embeddings-inference")[0]
    named = set(re.findall(r"`(--[\w-]+\w)", page)) - {"--no", "--otlp-traces-endpoint"}
    assert {f"--{name.replace('_', '-')}" for name in ALIASES} <= named
    assert [x for x in named if not (vllm.find(x) or x in PARSER._option_string_actions)] == []
