"""No grammar ends, hangs or bloats the process that serves it."""

import contextlib
import gc
import json
import subprocess
import sys
import weakref
from random import Random

import psutil
import pytest

from volery.protos.api.errors import InvalidRequest
from volery.workers import Request, SamplingParams
from volery.workers.engine.grammar import compiler, matcher, native

from support.engines import assert_idle, drain, greedy, load
from support.grammars import allowed, draw, new_grammars, ref_chain, request, shared_grammars, takes
from support.servers import eventually

SLOW = {"type": "string", "allOf": [{"pattern": "a"}] * 12_000}


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny[1])


@contextlib.contextmanager
def new_processes():
    """Gives a function that lists the descendants that have started since."""
    before = set(psutil.Process().children(recursive=True))
    yield lambda: [x for x in psutil.Process().children(recursive=True) if x not in before]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("constraint", "limit"),
    [
        (lambda: {"json_schema": ref_chain(7000)}, "json_schema: .* (8 MiB of stack|5 s)"),
        (lambda: {"regex": r"\w" * 130_000}, "regex: takes over 256 MiB"),
    ],
)
def test_a_grammar_that_would_end_its_process_is_refused_by_its_limit(engine, constraint, limit):
    with pytest.raises(InvalidRequest, match=limit):
        engine.add(Request("r", [1], SamplingParams(**constraint())))
    assert_idle(engine)
    assert engine.generate([[1]], SamplingParams(choice=["ok"]))[0].text == "ok"


def test_a_slow_grammar_is_refused_and_its_verdict_is_remembered(monkeypatch):
    monkeypatch.setattr(compiler, "TRIAL_LIMITS_S", (0.02, 0.05))
    grammars = new_grammars()
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=r"takes over 0\.05 s to compile"):
            grammars.matcher(request(json_schema=SLOW))
        grammars.sandboxes = []


def test_a_deep_grammar_that_passes_is_safe_on_a_thread_with_a_small_stack():
    def serve():
        return takes(shared_grammars().matcher(request(json_schema=ref_chain(1000))), "null")

    assert native.on_stack(256 << 10, serve)


def test_gigabytes_of_forced_text_behind_a_choice_cost_nothing():
    vast = {"type": "array", "minItems": 10**6, "items": {"const": "x" * 100_000}}
    state = shared_grammars().matcher(request(json_schema={"anyOf": [vast, {"const": True}]}))
    for token in b'["xx':
        assert token in allowed(state)
        state.consume_token(token)
    assert state.grammar.size < 32 << 20


def test_an_answer_that_spoils_a_grammar_does_not_spoil_it_for_the_next():
    asked = request(regex="z|a(([a-z ]{1,900} ?){1,900},?){1,900}!")
    start = shared_grammars().matcher(asked)
    state = start.deep_copy()
    for token in b"a" + b"bc d," * 400:
        allowed(state)
        state.consume_token(token)
    assert "lexer error" in state.get_error()
    assert takes(shared_grammars().matcher(asked), "z")


def test_a_grammar_whose_masks_are_too_slow_fails_its_request_alone(engine, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_MASK_S", 0)
    monkeypatch.setattr(matcher, "_MASK_GRACE_S", 1e-4)
    engine.add(Request("free", [1], greedy(200)))
    engine.add(Request("held", [1], SamplingParams(regex="[a-z]{199}", n=2)))
    last = {output.request_id: output for output in drain(engine)}
    assert last["free"].finish_reason == "length"
    assert (last["held"].error_field, last["held"].error[-10:]) == ("regex", "ms a token")
    assert_idle(engine)


def test_when_grammars_outgrow_their_memory_the_largest_fails(monkeypatch):
    monkeypatch.setattr(matcher, "MAX_GRAMMAR_BYTES", 32 << 20)
    grammars = new_grammars()
    small = grammars.matcher(request(regex="a+"))
    large = grammars.matcher(request(json_object=True, prefill='{"a":' + "[" * 10_000))
    assert not large.is_error()
    psutil.heap_trim()
    matcher.compute_masks([large.deep_copy() for _ in range(400)])
    assert "may take 32 MiB" in large.get_error()
    assert takes(small, "aa")


def test_only_the_latest_grammars_are_kept(monkeypatch):
    monkeypatch.setattr(matcher, "_CACHED", 4)
    grammars, kept = new_grammars(), weakref.WeakSet()
    for number in range(20):
        start = grammars.matcher(request(json_schema={"const": number}))
        assert draw(start, Random(0)) == str(number)
        kept.add(start.grammar)
    assert len(kept) == 4


def test_the_trials_processes_are_light_come_back_and_end_with_their_engine():
    with new_processes() as started:
        grammars = new_grammars()
        grammars.matcher(request(regex="a"))
        keeper, runner = started()
        assert not any("torch" in x.path for x in runner.memory_maps())
        runner.kill()
        eventually(lambda: ended(keeper))
        assert takes(grammars.matcher(request(regex="b")), "b")
        processes = started()
        del grammars
        gc.collect()
        eventually(lambda: all(map(ended, processes)))


def test_they_end_when_their_worker_is_killed():
    code = (
        f"import sys; sys.path = {json.dumps(sys.path)}; from support.grammars import *;"
        "shared_grammars().matcher(request(regex='a')); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as worker:
        worker.stdout.readline()
        processes = psutil.Process(worker.pid).children(recursive=True)
        worker.kill()
    assert len(processes) == 2
    eventually(lambda: all(map(ended, processes)))
