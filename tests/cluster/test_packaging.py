import shutil
import subprocess
import sys
import zipfile
from collections import Counter

from support.paths import FOLDERS, ROOT


def test_the_wheel_holds_every_source_file(tmp_path):
    source = tmp_path / "source"
    for folder in (*FOLDERS, "examples"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    expected = {f"volery/{f.relative_to(source)}" for f in source.rglob("*") if f.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("volery/")} == expected


def test_the_stubs_are_those_of_the_proto_file(tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "volery/protos")
    outputs = "--python_out=.", "--pyi_out=.", "--grpc_python_out=."
    command = [
        sys.executable,
        "-m",
        "grpc_tools.protoc",
        "-I.",
        *outputs,
        "volery/protos/volery.proto",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    for name in ("volery_pb2.py", "volery_pb2.pyi", "volery_pb2_grpc.py"):
        fresh = (tmp_path / "volery/protos" / name).read_text()
        assert fresh == (ROOT / "protos" / name).read_text(), "run `make protos`"


def test_no_folder_has_more_than_15_source_files():
    files = (x for folder in FOLDERS for x in (ROOT / folder).rglob("*.py") if x.stem != "__init__")
    counts = Counter(file.parent for file in files)
    assert max(counts.values()) <= 15, counts.most_common(3)
