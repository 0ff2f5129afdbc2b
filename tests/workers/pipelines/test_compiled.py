"""The compiled form against the eager form, and the cache that holds its graphs."""

import json
import math
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.client import Build as BuildStatus
from volery.client import Client
from volery.common.pipelines.files import read_pipelines
from volery.kernels.cpu.build import cache_folder
from volery.workers import Pipeline
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.graphs import lists
from volery.workers.pipelines.runtime import build, cache
from volery.workers.pipelines.runtime.child import JobFailed
from volery.workers.pipelines.runtime.export import compile_graph, export_graph
from volery.workers.pipelines.runtime.native import native_classes
from volery.workers.pipelines.runtime.program import Graph, Layout

from support.capture import record_call
from support.engines import options
from support.pipelines import (
    EVERYTHING,
    REQUEST,
    WORDS,
    assert_same,
    eager,
    everything,
    request,
    run_together,
    with_triton_kernels,
)
from support.processes import python, volery
from support.servers import LocalCluster, eventually

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("everything"))


@pytest.fixture(scope="module")
def oracle(file, tiny):
    return eager(file, tiny[1])


@pytest.fixture(scope="module")
def compiled(file, tiny):
    pipeline = Pipeline.load(file, tiny[1], options())
    assert pipeline.state.form == "compiled"
    return pipeline


def graphs_of(pipeline):
    return {n: x for stage in pipeline.plan.stages for n, x in stage.program.graphs().items()}


@settings(max_examples=60)
@given(st.lists(REQUEST, min_size=1, max_size=9))
def test_compiled_agrees_with_eager_in_any_packing(compiled, oracle, requests):
    assert_same(run_together(compiled, requests), [oracle.run(**inputs) for inputs in requests])


def test_the_smallest_sizes_were_not_specialised_away(compiled, oracle):
    for inputs in (request("", [""]), request("", []), request("", ["a"], exclude=WORDS)):
        assert_same(compiled.run(**inputs), oracle.run(**inputs))


def test_a_run_enters_no_python_and_lets_go_of_the_gil(compiled):
    stage, runtime = compiled.plan.stages[0], compiled.forms.runners[0]._runtime
    runtime.start(stage.feed([compiled.prepare("", request("a" * 90, ["b" * 70] * 6))] * 2))
    go, seen, calls, advance = threading.Event(), [], [], runtime._native.advance
    other = threading.Thread(target=lambda: go.wait() and seen.append("another thread"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so only a call that lets go of the GIL gives the other its turn
    other.start()
    go.set()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        seen.append(advance(math.inf, 0))
    finally:
        sys.setprofile(None)
        sys.setswitchinterval(interval)
        other.join()
    assert seen == ["another thread", True]
    assert [frame.f_code.co_name for frame in calls] in ([], ["is_exporting"])  # torch's, on entry


@pytest.mark.parametrize("form", ["compiled", "oracle"])
def test_a_run_that_pauses_after_every_call_gives_the_same_result(form, request):
    pipeline, inputs = (
        request.getfixturevalue(form),
        {"query": "a", "documents": ["b"], "priors": [1]},
    )
    job = pipeline.prepare("", inputs)
    assert len(list(pipeline.execute([job], lambda: 0))) > 30
    # Threads add up mean pooling in any order, so its last bit may differ.
    assert_same(pipeline.result(job), pipeline.run(**inputs), tolerance=1e-6)
    assert list(pipeline.result(job).timings) == list(pipeline.spec.nodes)
    assert min(job.seconds.values()) > 0


def test_the_compiled_form_takes_over_with_recordings_of_its_own(compiled, file, tiny, oracle):
    launches = []

    def record(run):
        return record_call(lambda: launches.append(run()))

    (spec,) = read_pipelines([file])
    model_cache = ModelCache(str(tiny[1]), options(device="cpu", max_step_tokens=128))
    pipeline = Pipeline(spec, model_cache, record=record)
    pipeline.forms.finish_chores()
    pipeline.forms.start_build(background=False)
    assert pipeline.state.form == "compiled"
    for count in (3, 1, 8, 5):
        launches.clear()
        requests = [request("q" * (i + count), exclude=WORDS[:i]) for i in range(count)]
        assert_same(run_together(pipeline, requests), [oracle.run(**x) for x in requests])
        assert len(launches) >= 6 + 2 * 2  # each model's prefill, and two steps of each search


@pytest.mark.parametrize("precision", ["full", "fp8-all"])
def test_every_graph_exports_with_the_triton_kernels_as_nodes(file, family, precision):
    """`make check-cuda` takes them the rest of the way."""
    for name, graph in graphs_of(with_triton_kernels(file, family("qwen3")[1], precision)).items():
        if "layer" in name or precision == "full":
            code = export_graph(graph, CPU).graph_module.code
            assert code.count("triton_kernel_wrapper_mutation(") >= 5 or "layer" not in name
            assert ("float8_e4m3fn" in code) == (precision != "full")


def add_twice(k, *, x, inner, weight):
    return (k.linear(inner, weight, 5, k.linear(inner, weight, 5, x)),)


def test_a_gpus_residual_is_added_in_place_when_compiled(compiled, tmp_path):
    """The operator is the same on a CPU."""
    kernels = pytest.importorskip("volery.kernels.gpu.kernels").TritonKernels(CPU, torch.float32)
    tensors = {"x": torch.randn(3, 5), "inner": torch.randn(3, 7), "weight": torch.randn(5, 7)}
    layouts = {name: Layout(x.dtype, tuple(x.shape)) for name, x in tensors.items()}
    compile_graph(Graph(partial(add_twice, kernels), layouts), CPU, tmp_path)
    x, inner, weight = tensors.values()
    expected = x + 2 * inner @ weight.T
    (actual,) = native_classes().Graph(str(*tmp_path.iterdir())).run([x, inner, weight])
    torch.testing.assert_close(actual, expected)
    assert actual.data_ptr() == x.data_ptr()


def test_other_weights_terms_and_bounds_in_list_nodes_need_no_other_graph(oracle, tiny, tmp_path):
    text = EVERYTHING.replace("{score: 2, priors: -1}, bias: 0.5", "{priors: 3, score: 1, w: 7}")
    text = text.replace("k: 3, carry: {", "k: 2, carry: {priors: priors, ")
    text = text.replace("  query: text", "  query: text\n  w: number").replace("ems: 6", "ems: 5")
    (changed := everything(tmp_path)).write_text(text)
    assert graphs_of(eager(changed, tiny[1])).keys() == graphs_of(oracle).keys()


def test_the_caches_key_covers_the_code_that_graphs_are_traced_from(oracle):
    traced = set()
    sys.setprofile(lambda frame, *_: traced.add(frame.f_code.co_filename))
    try:
        for graph in graphs_of(oracle).values():
            export_graph(graph, CPU)
    finally:
        sys.setprofile(None)
    root = str(cache._PACKAGE_ROOT)
    ours = {x for x in traced if x.startswith((f"{root}/workers", f"{root}/kernels"))}
    assert any(x.endswith("layers/layer.py") for x in ours)
    assert ours <= set(map(str, cache.traced_sources()))


def test_a_source_that_has_moved_is_an_error(monkeypatch):
    monkeypatch.setattr(cache, "_ALSO_TRACED", ["kernels/renamed.py"])
    with pytest.raises(FileNotFoundError):
        cache.traced_sources()


class TestCache:
    @pytest.fixture
    def folder(self, compiled, tmp_path, monkeypatch):
        """A copy of the graphs in a cache of its own. Compiling copies from the original."""
        self.original = original = compiled.forms.build.cache
        self.built = built = []
        (tmp_path / "native").symlink_to(cache_folder() / "native")
        monkeypatch.setenv("VOLERY_CACHE", str(tmp_path))
        (folder := cache.GraphCache(compiled.device).folder).mkdir(parents=True)
        for graph in graphs_of(compiled).values():
            shutil.copy(original.find(graph), folder)

        class Copier:
            def __init__(self, idle):
                self.stop = self.close = list

            def run(self, job, limit_s, log):
                graph, _, folder = job.args
                if not (package := original.find(graph)):
                    raise JobFailed("is unknown")
                built.append(graph.name)
                shutil.copy(package, folder)

        monkeypatch.setattr(build, "Child", Copier)
        return folder

    def empty(self, folder):
        for package in folder.glob("*.pt2"):
            package.unlink()

    def test_a_warm_start_compiles_nothing_and_writes_nothing(self, folder, file, tiny):
        before = set(folder.iterdir())
        pipeline = eager(file, tiny[1])
        pipeline.forms.start_build(background=True)
        assert pipeline.state.form == "compiled"
        assert (self.built, set(folder.iterdir())) == ([], before)

    @pytest.mark.parametrize("damage", ["flip", "cut", "delete", "unfinished"])
    def test_a_damaged_graph_alone_is_rebuilt(self, folder, file, tiny, oracle, damage):
        package = next(folder.glob("score_head*.pt2"))
        name, data = package.name.split(".")[0], bytearray(package.read_bytes())
        data[len(data) // 2] ^= 1
        package.write_bytes(data if damage == "flip" else data[:99])
        if damage == "delete":
            package.unlink()
        if damage == "unfinished":
            package.rename(folder / f"unfinished-{name}.pt2")
        pipeline = Pipeline.load(file, tiny[1], options())
        assert (pipeline.state.form, self.built) == ("compiled", [name])
        assert_same(pipeline.run(**request()), oracle.run(**request()))

    @pytest.mark.parametrize("part", ["FORMAT", "_code_digest", "_describe"])
    def test_another_toolchain_has_a_folder_of_its_own(self, folder, monkeypatch, part):
        monkeypatch.setattr(cache, part, 99 if part == "FORMAT" else lambda *_: "other")
        assert cache.GraphCache(CPU).folder != folder

    def test_a_model_of_another_shape_does_not_get_these_graphs(self, folder, file, family):
        state = Pipeline.load(file, family("qwen3")[1], options()).state
        assert (state.form, state.build.phase) == ("eager", "failed")
        assert "is unknown" in state.build.problem

    @pytest.mark.parametrize("graph", ["embedding_head", "layer"])
    def test_a_cached_graph_that_is_wrong_is_never_used(
        self, folder, file, tiny, caplog, monkeypatch, graph
    ):
        """A beam's layer runs only once the search takes a second step."""
        call = Graph.__call__

        def other(self, *tensors):
            results = call(self, *tensors)
            return [2 * x for x in results] if self.name.startswith(graph) else results

        monkeypatch.setattr(Graph, "__call__", other)
        assert Pipeline.load(file, tiny[1], options()).state.form == "eager"
        assert "FALLING BACK to the eager form" in caplog.text
        assert f"compiled, {graph}-" in caplog.text

    def test_workers_that_start_together_build_each_graph_once(self, folder, oracle):
        self.empty(folder)
        graphs = graphs_of(oracle)
        builds = [build.Build("x", graphs.values(), oracle.device, False) for _ in range(4)]
        for each in builds:
            each.start()
        for each in builds:
            each.wait()
            assert (each.error, each.built) == (None, len(graphs) + 1)
        assert sorted(self.built) == sorted(graphs)

    def test_a_wait_for_another_process_has_a_limit(self, folder, oracle, monkeypatch):
        self.empty(folder)
        monkeypatch.setattr(build, "PATIENCE_S", 1)
        held, *_ = graphs = graphs_of(oracle)
        with FileLock(folder / f"{held}.lock"):
            (waiting := build.Build("x", graphs.values(), oracle.device, False)).start()
            waiting.wait()
        assert (waiting.error, sorted(self.built)) == (None, sorted(graphs))

    def test_requests_succeed_before_during_and_after_the_change(self, folder, file, tiny, oracle):
        self.empty(folder)
        graphs, expected, stop = graphs_of(oracle), oracle.run(**request()), threading.Event()

        def replicas():
            return [worker.pipelines[0] for worker in client.status().workers]

        def keep_asking():
            while not stop.is_set():
                assert_same(client.run("everything", **request()), expected)

        with ExitStack() as stack:
            lock = stack.enter_context(FileLock(folder / f"{next(iter(graphs))}.lock"))
            cluster = LocalCluster(tiny[1], workers=2, pipelines=[file], compile="background")
            client = stack.enter_context(Client(stack.enter_context(cluster).address))
            threads = stack.enter_context(ThreadPoolExecutor())
            stack.callback(stop.set)
            callers = [threads.submit(keep_asking) for _ in range(4)]
            waiting = BuildStatus(phase="building", built=len(graphs), total=len(graphs) + 1)
            eventually(lambda: waiting in [x.build for x in replicas()])
            assert_same(client.run("everything", **request()), expected)
            assert {x.form for x in replicas()} == {"eager"}
            lock.release()
            eventually(
                lambda: {(x.form, x.build.phase) for x in replicas()} == {("compiled", "done")}
            )
            assert_same(client.run("everything", **request()), expected)
        assert [caller.result() for caller in callers] == [None] * 4
        assert sorted(self.built) == sorted(graphs)


def test_a_graph_that_does_not_compile_leaves_its_cause_in_a_log(compiled):
    graph = Graph(partial(lists.top_k), {"scores": Layout(torch.float32, (2, 3))})
    (broken := build.Build("x", [graph], compiled.device, False)).start()
    broken.wait()
    assert f"{graph.name} did not compile" in str(broken.error)
    assert "'ranks'" in (broken.cache.folder / f"{graph.name}.log").read_text()


def test_the_compile_command(compiled, file, tiny):
    result = volery("compile", file, "--model", tiny[1], "--device", "cpu", "--json")
    report, folder = json.loads(result.stdout), compiled.forms.build.cache.folder
    assert (report["artefact"], report["rebuilt"]) == (str(folder), False)
    assert report["peak_bytes"] == compiled.peak_bytes
    refused = volery("compile", file)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "--model" in refused.stderr
    refused = volery("compile", file, "--model", tiny[1], "--quantization", "int3")
    assert "quantization must be" in refused.stderr


def test_with_no_compiler_the_eager_form_runs_and_says_so(file, tiny, oracle, tmp_path):
    code = f"""
import json
from volery.workers import Pipeline
pipeline = Pipeline.load({str(file)!r}, {str(tiny[1])!r})
print(json.dumps(pipeline.run(**{request()})))
"""
    result = python(
        code, CXX="no-such-compiler", VOLERY_CACHE=str(tmp_path), CUDA_VISIBLE_DEVICES=""
    )
    assert "FALLING BACK to the eager form of pipeline everything" in result.stderr
    assert_same(json.loads(result.stdout), oracle.run(**request()))
