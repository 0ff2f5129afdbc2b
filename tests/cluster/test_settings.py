import argparse
import contextlib
import hashlib
from dataclasses import fields
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.cluster.autoscaling import WorkerPolicy
from volery.cluster.flags import add_flags, settings_from_flags
from volery.cluster.layout import Layout, RayNode, plan_layouts
from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError

from support.junk import junk

CLEAN = "model: some/módel\nworkers: 2\nkv_tokens: 4096\nmemory_fraction: 0.5\n"
EXPECTED = Settings(model="some/módel", workers=2, kv_tokens=4096, memory_fraction=0.5)


@pytest.fixture
def parse(tmp_path):
    def run(content, *flags):
        file = tmp_path / "settings.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        parser = argparse.ArgumentParser()
        add_flags(parser)
        return settings_from_flags(parser.parse_args([*flags, "--config", str(file)]))

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"),
        "---\n# a comment\n" + CLEAN.replace("kv_tokens", "kv-tokens") + "max_context:\n",
        CLEAN.replace("4096", '"4096"').replace("0.5", "5e-1"),
        CLEAN.replace("4096", "04096").replace(": 2", ": 02"),
    ],
)
def test_a_file_as_people_save_it_equals_the_clean_one(parse, content):
    assert parse(content) == EXPECTED


def test_yaml_does_not_guess_at_types(parse):
    settings = parse("model: 1.10\nname: no\nmax_running: 0100")
    assert (settings.model, settings.name, settings.max_running) == ("1.10", "no", 100)


def test_pipelines_in_a_file_are_relative_to_it(parse, tmp_path):
    for value in ("a.yaml", "[a.yaml]"):
        assert parse(f"{CLEAN}pipelines: {value}").pipelines == (str(tmp_path / "a.yaml"),)
    flags = "--pipeline", "b.yaml", "--pipeline", "c.yaml", "--pipelines-only"
    settings = parse(f"{CLEAN}pipelines: a.yaml", *flags)
    assert (settings.pipelines, settings.pipelines_only) == (("b.yaml", "c.yaml"), True)


def test_the_disk_tiers_folder_in_a_file_is_relative_to_it(parse, tmp_path):
    assert parse(f"{CLEAN}disk_kv: kv").disk_kv == str(tmp_path / "kv")


def test_flags_win_and_take_the_same_values(parse):
    flags = "some/módel", "--workers", "2", "--kv-tokens", "4096", "--memory-fraction", "0.5"
    assert parse("", *flags) == parse("workers: 7\nkv-tokens: 99\nmodel: x", *flags) == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kv_token: 5", "unknown setting 'kv_token'; did you mean kv_tokens"),
        ("workers: 3", "line 5: workers is given twice"),
        ("kv-tokens: 64", "line 5: kv-tokens is given twice"),
        ("max_running: many", "max_running: .*integer.*'many'"),
        ("max_running: 1.5", "max_running: .*integer"),
        ("max_running: yes", "max_running"),
        ("max_running: 0", "max_running must be at least 1, not 0"),
        ("block_size: 12", "block_size must be a power of two"),
        ("gpus_per_worker: .nan", "gpus_per_worker"),
        ("grpc_port: 70000", "grpc_port must be from 0 to 65535"),
        ("device: tpu", "device: .*'cuda'.*'tpu'"),
        ("host: [a", "line 6"),
        ("name: !!python/object:os.system x", "line 5"),
    ],
)
def test_a_mistake_is_named(parse, line, message):
    with pytest.raises(SetupError, match=message):
        parse(f"{CLEAN}{line}\n")


def test_a_file_in_another_encoding_or_with_no_model_is_refused(parse):
    with pytest.raises(SetupError, match="line 1: not UTF-8"):
        parse(CLEAN.encode("cp1252"))
    with pytest.raises(SetupError, match="no model is named"):
        parse("workers: 1")


@pytest.mark.parametrize(
    ("settings", "nodes", "layout"),
    [
        ({}, [RayNode(8, 0)], Layout(1, 0, 8, 8, 1)),
        ({"workers": 3}, [RayNode(8, 0)], Layout(3, 0, 2, 2, 1 / 3)),
        ({"workers": 3}, [RayNode(2, 0)], Layout(3, 0, 0.666, 1, 1 / 3)),
        (
            {"workers": 3, "ray_address": "auto"},
            [RayNode(0, 0), RayNode(8, 0), RayNode(8, 0)],
            Layout(3, 0, 4, 4, 0.5),
        ),
        ({}, [RayNode(16, 4)], Layout(4, 1, 0, 1, 1)),
        ({"tensor_parallel": 2}, [RayNode(16, 4)], Layout(2, 1, 0, 1, 1)),
        ({"tensor_parallel": 2, "max_workers": 2}, [RayNode(8, 0)], Layout(1, 0, 2, 2, 1 / 4)),
        ({"gpus_per_worker": 0.3}, [RayNode(16, 2)], Layout(6, 0.3, 0, 1, 0.3)),
        ({"device": "cpu", "cpus_per_worker": 4}, [RayNode(16, 2)], Layout(1, 0, 4, 4, 1)),
    ],
)
def test_workers_get_a_gpu_or_a_share_of_the_cores(settings, nodes, layout):
    assert plan_layouts([Settings(model="m", **settings)], nodes) == [layout]


def test_more_workers_than_gpus_are_refused_instead_of_waiting_for_ever():
    with pytest.raises(SetupError, match=r"3 worker.* do not fit 2 GPU"):
        plan_layouts([Settings(model="m", workers=3)], [RayNode(16, 2)])


@settings(max_examples=500)
@given(st.dictionaries(st.sampled_from([x.name for x in fields(Settings)]), junk, max_size=3))
def test_any_values_give_settings_or_a_clear_error(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "junk.yaml"
    file.write_text(yaml.safe_dump({"model": "m"} | values))
    add_flags(parser := argparse.ArgumentParser())
    with contextlib.suppress(SetupError):
        assert settings_from_flags(parser.parse_args(["--config", str(file)])).model


@pytest.mark.parametrize(
    ("requests", "kv_use", "workers"),
    [([0, 0], [0, 0], 0), ([64, 65], [0.1, 0.1], 3), ([3, 2], [0.9, 0.8], 3), ([], [], 7)],
)
def test_autoscaling_goes_by_whichever_of_requests_and_kv_needs_more(requests, kv_use, workers):
    reports = {"open_requests": dict(enumerate(requests)), "kv_use": dict(enumerate(kv_use))}
    context = SimpleNamespace(aggregated_metrics=reports, target_num_replicas=7)
    assert WorkerPolicy(64, 0.8)(context)[0] == workers


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"tensor_parallel": 4}, "6 heads and 2 KV heads; the sizes that do are 1, 2, 6$"),
        ({"tensor_parallel": 2, "pipelines": "p.yaml"}, "pipelines.* are not split"),
        ({"tensor_parallel": 2, "task": "embed"}, "embedding models are not split"),
        ({"workers": 3, "max_workers": 2}, "max_workers must be at least 3"),
        ({"router_label": "role=router"}, "set VOLERY_ADMIN_KEY and VOLERY_LEDGER"),
        ({"dashboard_port": 8265}, "dashboard_port is for a private Ray"),
        ({"host": "0.0.0.0"}, "give --require-keys"),
        ({"max_worker": 2}, "did you mean max_workers"),
    ],
)
def test_the_builder_refuses_with_the_cause(tiny, args, message):
    from volery.cluster.app import build

    with pytest.raises(SetupError, match=message):
        build({"model": str(tiny[1]), "ledger": ":memory:"} | args)


def test_the_builder_takes_vllms_key_from_the_environment(tiny, monkeypatch):
    from volery.cluster import app

    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setattr(app, "build_application", lambda settings, *_: settings)
    settings = app.build({"model": str(tiny[1]), "ledger": ":memory:", "host": "0.0.0.0"})
    assert settings.api_key_digests == (hashlib.sha256(b"sesame").hexdigest(),)
    own = {"model": str(tiny[1]), "ledger": ":memory:", "api-key-digests": ["a" * 64]}
    assert app.build(own).api_key_digests == ("a" * 64,)


MODELS = """
kv-tokens: 4096
quantization: int8
models:
  - a
  - {model: b, kv-tokens: 512, quantization: null, pipelines: p.yaml, lora: {x: tuned, y: org/y}}
"""


def test_each_model_takes_what_it_leaves_out_from_the_top(parse, tmp_path):
    (tmp_path / "tuned").mkdir()
    a, b = parse(MODELS, "--max-running", "3").by_model()
    assert a == Settings(model="a", kv_tokens=4096, quantization="int8", max_running=3)
    own = {"pipelines": (str(tmp_path / "p.yaml"),), "lora": (f"x={tmp_path / 'tuned'}", "y=org/y")}
    assert b == Settings(model="b", kv_tokens=512, max_running=3, **own)


def test_what_is_of_one_model_goes_to_the_first_on_the_command_line(parse):
    a, b = parse("workers: 2", "a", "b", "--lora", "x=y", "--revision", "v1").by_model()
    assert (a.adapters, a.revision, a.workers) == ({"x": "y"}, "v1", 2)
    assert b == Settings(model="b", workers=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: [a, a]", r"models\[1\]: a is served twice"),
        ("models: [a, {workers: 2}]", r"models\[1\]: no model is named"),
        ("models: [{model: a, http_port: 1}]", "http_port is of the whole cluster"),
        ("models: [{model: a, workers: x}]", r"models\[0\]: workers"),
        ("models: [{model: a, wrkers: 1}]", "did you mean workers"),
        ("models: a", "models"),
        ("{models: [a], embedder: b}", "embedder is of one model"),
        (f"models: {[*map(str, range(65))]}", "over 64"),
        ("{model: a, workers: 0}", "workers must be at least 1"),
        ("{model: a, routers: 0}", "routers must be from 1 to 64"),
        ("{model: a, join: volery}", "another application"),
        ("{model: a, lora: x}", "NAME=PATH"),
        ("{model: a, lora: [x=y, x=z]}", "of different names"),
        ("{model: a, lora: x y=z}", "lora 'x y': must be"),
        ("{model: a, lora: x=y, tensor_parallel: 2}", "adapters are not split over devices"),
    ],
)
def test_a_fault_in_a_fleets_settings_is_named(parse, text, cause):
    with pytest.raises(SetupError, match=cause):
        parse(text)


def test_models_divide_the_cores_and_small_ones_share_a_gpu():
    def layouts(node, *entries):
        return plan_layouts([Settings(model=str(i), **x) for i, x in enumerate(entries)], [node])

    asleep, half = {"workers": 0, "max_workers": 2}, {"gpus_per_worker": 0.5}
    assert layouts(RayNode(6, 0), {}, asleep) == [
        Layout(1, 0, 2, 2, 1 / 3),
        Layout(0, 0, 2, 2, 1 / 3),
    ]
    found = layouts(RayNode(8, 2), half, {}, half, asleep)
    assert [(x.workers, x.gpus) for x in found] == [(1, 0.5), (1, 1), (1, 0.5), (0, 1)]
    with pytest.raises(SetupError, match=r"need 3 GPU.*gpus_per_worker"):
        layouts(RayNode(8, 2), *[{"gpus_per_worker": 0.6}] * 3)
