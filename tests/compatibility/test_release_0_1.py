"""Programs and files of the first release, run as they were written."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from volery.protos import admin_pb2, volery_pb2
from volery.router.observability.metrics import Metrics

from support.paths import RELEASE
from support.processes import Served, volery

METRICS = """
time_to_first_token_seconds inter_token_latency_seconds request_queue_time_seconds
e2e_request_latency_seconds request_success:finished_reason request_failure:reason prompt_tokens
generation_tokens:worker prefix_cache_queries prefix_cache_hits num_preemptions:worker
num_requests_running:worker num_requests_waiting:worker kv_cache_usage_perc:worker workers
slow_fallback:worker moved_requests placed_requests:worker placement_expected_hits
feather_tip_tokens:worker feather_stop_share:worker auction_round_size auction_price_credits
ledger_away pipeline_latency_seconds:pipeline pipeline_node_seconds:pipeline:node
"""


def assert_keeps(now, then, path="output"):
    """It may have more keys than it had."""
    if isinstance(then, dict):
        assert not then.keys() - now.keys(), path
        for key in then:
            assert_keeps(now[key], then[key], f"{path}[{key!r}]")
    elif isinstance(then, list):
        assert len(now) == len(then), path
        for place, pair in enumerate(zip(now, then, strict=True)):
            assert_keeps(*pair, f"{path}[{place}]")
    else:
        assert now == (pytest.approx(then, abs=1e-3) if type(then) is float else then), path


def check_program(name, folder, **env):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command, env = [sys.executable, f"programs/{name}.py"], os.environ | env | {"PATH": path}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    now, then = (
        json.loads(result.stdout),
        json.loads((folder / f"expected/{name}.json").read_text()),
    )
    assert_keeps(now, then)
    return now, then


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """From the release's settings file, which names its pipeline files and its ledger."""
    folder = shutil.copytree(RELEASE, tmp_path_factory.mktemp("release") / "files")
    with contextlib.closing(sqlite3.connect(folder / "ledger.db")) as ledger:
        ledger.executescript((folder / "ledger.sql").read_text())
    env = {"VOLERY_ADMIN_KEY": "the-admin-key-of-the-release"}
    with Served("--config", folder / "settings.yaml", "--compile", "off", env=env) as served:
        added = volery("tenants", "key", "acme", "--address", served.address, env=env)
        key = next(word for word in added.stdout.split() if word.startswith("vk-"))
        yield folder, env | {"ADDRESS": served.address, "URL": served.url, "VOLERY_API_KEY": key}


@pytest.mark.parametrize("name", ["python_client", "grpc_stubs", "http_routes", "command_line"])
def test_a_program_that_calls_a_cluster_gets_what_it_got(cluster, name):
    folder, env = cluster
    check_program(name, folder, **env)


def test_a_program_that_uses_the_library_gets_what_it_got():
    check_program("library", RELEASE)


def test_no_name_argument_or_flag_is_gone_and_no_new_argument_is_required():
    now, then = check_program("surface", RELEASE)
    callables = [name for name in then if name.startswith("volery.")]
    new = {(name, x): now[name][x] for name in callables for x in now[name].keys() - then[name]}
    assert [argument for argument, facts in new.items() if not facts.get("optional")] == []


def test_no_metric_or_label_is_gone():
    kind = mock.Mock()
    Metrics(SimpleNamespace(Counter=kind, Gauge=kind, Histogram=kind), "model")
    now = {call.args[0]: set(call.kwargs["tag_keys"]) for call in kind.call_args_list}
    for name, *labels in (metric.split(":") for metric in METRICS.split()):
        assert now[f"volery_{name}"] >= {"model_name", *labels}


def contract(files):
    """Each field, enum value and method, with all that a stub depends on."""
    facts = set()

    def note_enums(enums):
        facts.update((x.full_name, value.name, value.number) for x in enums for value in x.values)

    def note_messages(messages):
        for message in messages:
            note_enums(message.enum_types)
            note_messages(message.nested_types)
            for x in message.fields:
                parts = x.message_type, x.enum_type, x.containing_oneof
                names = (part and part.full_name for part in parts)
                facts.add((x.full_name, x.number, x.type, x.is_repeated, x.has_presence, *names))

    for file in files:
        note_enums(file.enum_types_by_name.values())
        note_messages(file.message_types_by_name.values())
        for x in (x for service in file.services_by_name.values() for x in service.methods):
            ends = x.input_type.full_name, x.output_type.full_name
            facts.add((x.full_name, *ends, x.client_streaming, x.server_streaming))
    return facts


def test_no_field_of_the_proto_was_removed_or_renumbered(tmp_path):
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "-o", tmp_path / "set"]
    subprocess.run([*command, "volery.proto", "admin.proto"], cwd=RELEASE, check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    then = contract([pool.AddSerializedFile(file.SerializeToString()) for file in files])
    assert len(then) > 150
    assert then - contract([volery_pb2.DESCRIPTOR, admin_pb2.DESCRIPTOR]) == set()
