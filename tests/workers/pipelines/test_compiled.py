"""The compiled form against the eager form, and the artefact that holds it."""

import ctypes
import json
import math
import shutil
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.kernels.build import BuildError, cache_folder
from volery.kernels.reference import Kernels
from volery.workers import Pipeline
from volery.workers.devices import Recording
from volery.workers.pipelines.graphs import lists
from volery.workers.pipelines.runtime import artefact
from volery.workers.pipelines.runtime.compilers import compile_graphs
from volery.workers.pipelines.runtime.export import export_graph
from volery.workers.pipelines.runtime.native import NativeRuntime
from volery.workers.pipelines.runtime.program import Graph, Layout
from volery.workers.pipelines.shelf import ModelShelf

from support.engines import options
from support.pipelines import WORDS, assert_same, eager, everything, request, run_together
from support.processes import python, volery


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return everything(tmp_path_factory.mktemp("everything"))


@pytest.fixture(scope="module")
def oracle(file, tiny):
    return eager(file, tiny[1])


@pytest.fixture(scope="module")
def compiled(file, tiny):
    pipeline = eager(file, tiny[1])
    pipeline.compile()
    return pipeline


TEXT = st.text("abc ", max_size=50)
REQUEST = st.builds(
    request, TEXT, st.lists(TEXT, max_size=6), exclude=st.lists(st.sampled_from(WORDS), max_size=9)
)


@settings(max_examples=60)
@given(st.lists(REQUEST, min_size=1, max_size=9))
def test_compiled_agrees_with_eager_in_any_packing(compiled, oracle, requests):
    assert_same(run_together(compiled, requests), [oracle.run(**inputs) for inputs in requests])


def test_the_smallest_sizes_were_not_specialised_away(compiled, oracle):
    for inputs in (request("", [""]), request("", []), request("", ["a"], exclude=WORDS)):
        assert_same(compiled.run(**inputs), oracle.run(**inputs))


def test_a_run_enters_no_python_and_lets_go_of_the_gil(compiled):
    stage, runtime = compiled._plan.stages[0], compiled._runtimes[0]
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


def test_beam_steps_replay_from_recordings_with_fixed_buffers(file, tiny, oracle):
    """A callback stands in for cuGraphLaunch. Like a CUDA graph, it knows only its own buffers."""
    launches, pipeline = [], eager(file, tiny[1])
    graphs = pipeline.compile().load(None)

    def record(run):
        outputs = [x.clone() for x in run()]

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        def launch(graph, stream):
            launches.append(len(outputs[0]))
            with torch.inference_mode():
                for buffer, value in zip(outputs, run(), strict=True):
                    buffer.copy_(value)
            return 0

        return Recording(launch, outputs, ctypes.cast(launch, ctypes.c_void_p).value, 1)

    pipeline._runtimes = [NativeRuntime(x.program, graphs, record) for x in pipeline._plan.stages]
    for count in (3, 1, 8):
        requests = [request("q" * (i + count)) for i in range(count)]
        assert_same(run_together(pipeline, requests), [oracle.run(**x) for x in requests])
        assert set(launches) == {3 * count}
        launches.clear()


@pytest.mark.parametrize("fp8", [False, True])
def test_every_graph_exports_with_the_triton_kernels_as_nodes(file, family, fp8):
    """Tracing is as far as a machine with no GPU can take it."""
    triton_kernels = pytest.importorskip("volery.kernels.gpu").TritonKernels
    shelf = ModelShelf(str(family("qwen3")[1]), options())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "volery.workers.engine.startup.select_kernels",
            lambda device, dtype, _: Kernels(device, dtype),
        )
        spec = eager(file, family("qwen3")[1]).spec
        nodes = {
            n: replace(x, precision="fp8") if fp8 and hasattr(x, "precision") else x
            for n, x in spec.nodes.items()
        }
        stages = Pipeline(replace(spec, nodes=nodes), shelf, emulate_fp8=True)._plan.stages
    shelf.get().decoder.kernels.__class__ = triton_kernels
    for name, graph in stages[0].program.graphs().items():
        if "layer" in name or not fp8:
            code = export_graph(graph, torch.device("cpu")).graph_module.code
            assert code.count("triton_kernel_wrapper_mutation(") == 2 or "layer" not in name
            assert ("float8_e4m3fn" in code) == fp8


class TestArtefact:
    @pytest.fixture
    def folder(self, compiled, tmp_path, monkeypatch):
        """A copy of the artefact in a cache of its own. Compiling copies from the original."""
        original, self.built = compiled.artefact.folder, []
        (tmp_path / "native").symlink_to(cache_folder() / "native")
        monkeypatch.setenv("VOLERY_CACHE", str(tmp_path))

        def compile_graphs(packages, device, done):
            for package in packages:
                self.built.append(package.name)
                shutil.copyfile(original / package.name, package)

        monkeypatch.setattr(artefact, "compile_graphs", compile_graphs)
        return shutil.copytree(original, tmp_path / "pipelines" / original.name)

    def test_a_warm_start_compiles_nothing(self, folder, file, tiny):
        assert Pipeline.load(file, tiny[1], options()).state.form == "compiled"
        assert self.built == []
        manifest = json.loads((folder / "manifest.json").read_text())
        assert (manifest["format"], manifest["torch"]) == (1, torch.__version__)
        assert manifest["device"].startswith("cpu")
        assert manifest["model_fingerprint"]
        assert set(manifest["checksums"]) == {x.name for x in folder.glob("*.pt2")}

    @pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
    def test_a_damaged_graph_is_rebuilt(self, folder, file, tiny, oracle, damage):
        package = next(folder.glob("score_head*.pt2"))
        data = bytearray(package.read_bytes())
        data[len(data) // 2] ^= 1
        package.write_bytes(data if damage == "flip" else data[:99])
        if damage == "delete":
            package.unlink()
        assert_same(
            Pipeline.load(file, tiny[1], options()).run(**request()), oracle.run(**request())
        )
        assert self.built == [package.name]

    @pytest.mark.parametrize("key", ["format", "torch", "device", "code", "checksums", None])
    def test_a_stale_or_damaged_manifest_has_everything_rebuilt(self, folder, file, tiny, key):
        text = (folder / "manifest.json").read_text()
        (folder / "manifest.json").write_text(
            json.dumps(json.loads(text) | {key: 2}) if key else text[:50]
        )
        eager(file, tiny[1]).compile()
        assert sorted(self.built) == sorted(x.name for x in folder.glob("*.pt2"))
        assert (folder / "manifest.json").read_text() == text

    def test_a_model_of_another_shape_does_not_get_this_artefact(self, folder, file, family):
        with pytest.raises(BuildError):  # the stand-in compiler has no such graph
            eager(file, family("qwen3")[1]).compile()
        assert "layer" in self.built[-1] or "embed" in self.built[-1]

    def test_a_graph_that_compiles_wrongly_is_never_used(
        self, folder, file, tiny, caplog, monkeypatch
    ):
        (folder / "manifest.json").unlink()
        monkeypatch.setattr(torch.nn.functional, "normalize", lambda x: x)  # now eager differs
        assert Pipeline.load(file, tiny[1], options()).state.form == "eager"
        assert "FALLING BACK to the eager form" in caplog.text
        assert "disagrees with its eager form" in caplog.text
        assert not (folder / "manifest.json").exists()


def test_a_graph_that_does_not_compile_leaves_its_cause_in_a_log(tmp_path):
    graph = Graph(partial(lists.top_k, "many"), {"scores": Layout(torch.float32, (2, 3))})
    with pytest.raises(BuildError, match=r"the cause is in .*graph\.log"):
        compile_graphs({tmp_path / "graph.pt2": graph}, torch.device("cpu"), print)
    assert "slice indices" in (tmp_path / "graph.log").read_text()


def test_the_compile_command(compiled, file, tiny):
    result = volery("compile", file, "--model", tiny[1], "--device", "cpu", "--json")
    report = json.loads(result.stdout)
    assert (report["artefact"], report["rebuilt"]) == (str(compiled.artefact.folder), False)
    assert report["peak_bytes"] == compiled.peak_bytes
    refused = volery("compile", file)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "--model" in refused.stderr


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
