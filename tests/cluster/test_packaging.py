import json
import re
import shutil
import subprocess
import sys
import tarfile
import venv
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
import trustme

from support.oracle import assert_greedy
from support.paths import FOLDERS, ROOT, TESTS
from support.servers import ADMIN_KEY, LocalCluster

SHOP = """
name: shop
inputs:
  query: {type: vector, default: [1, 0]}
catalogues:
  goods: {file: goods.csv, item: sku, fields: {vector: vector}}
nodes:
  found: {kind: nearest, catalogue: goods, vector: query, field: vector, k: 9}
outputs: {items: found.items}
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def built(backend, kind, source, folder):
    run(sys.executable, "-c", f"import {backend} as x; x.build_{kind}({str(folder)!r})", cwd=source)
    return next(folder.glob("*.whl" if kind == "wheel" else "*.tar.gz"))


def files_of(wheel):
    return {str(file) for file in distribution_of(wheel).files}


def distribution_of(wheel):
    return next(iter(metadata.distributions(path=[str(wheel)])))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since setuptools builds in place."""
    source = tmp_path_factory.mktemp("source")
    for folder in (*FOLDERS, "examples"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


@pytest.fixture(scope="module")
def server_wheel(source, tmp_path_factory):
    return built("setuptools.build_meta", "wheel", source, tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def client_wheel(tmp_path_factory):
    return built("hatchling.build", "wheel", ROOT / "packages/client", tmp_path_factory.mktemp("c"))


@pytest.fixture
def environment(client_wheel, tmp_path):
    """The python and the site-packages of one that has the client and what that requires."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    shutil.unpack_archive(client_wheel, packages, "zip")
    for name in ("grpcio", "protobuf", "typing-extensions"):  # grpcio requires the last
        for file in metadata.files(name):
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            (packages / file).symlink_to(file.locate())
    return home / "bin/python", packages


def test_the_wheel_holds_every_source_file(source, server_wheel):
    files = (x for folder in (*FOLDERS, "examples") for x in (source / folder).rglob("*"))
    expected = {f"volery/{x.relative_to(source)}" for x in files if x.is_file()}
    assert {name for name in files_of(server_wheel) if name.startswith("volery/")} == expected


def test_the_client_has_the_servers_version_and_requires_what_the_stubs_do(
    server_wheel, client_wheel
):
    server, client = distribution_of(server_wheel), distribution_of(client_wheel)
    stubs = "".join(x.read_text() for x in ROOT.glob("protos/volery_pb2*.py"))
    grpcio = re.search(r"GRPC_GENERATED_VERSION = '(.+)'", stubs)[1].removesuffix(".0")
    protobuf = re.search(r"Protobuf Python Version: (.+)", stubs)[1]
    assert client.requires == [f"grpcio>={grpcio}", f"protobuf>={protobuf}"]
    assert client.version == server.version
    # Anyone could take that name on PyPI.
    assert not [x for x in server.requires if x.startswith("volery")]


def test_the_clients_sdist_builds_the_same_wheel(client_wheel, tmp_path):
    with tarfile.open(built("hatchling.build", "sdist", ROOT / "packages/client", tmp_path)) as tar:
        tar.extractall(tmp_path / "unpacked", filter="data")
    wheel = built("hatchling.build", "wheel", next((tmp_path / "unpacked").iterdir()), tmp_path)
    assert (wheel.name, files_of(wheel)) == (client_wheel.name, files_of(client_wheel))


def test_the_client_works_with_only_grpc_and_protobuf(environment, tiny, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := str(tmp_path / "router.pem")
    )
    (tmp_path / "shop.yaml").write_text(SHOP)
    (tmp_path / "goods.csv").write_text("sku,vector\na,1 1\nb,1 2\n")
    with LocalCluster(tiny[1], api_options={"tls_cert": pem, "tls_key": pem}) as cluster:
        program = TESTS / "support/client_alone.py", cluster.address, ADMIN_KEY
        seen = json.loads(run(environment[0], "-I", *program, cwd=tmp_path))

    tokens, chat, errors = seen.pop("tokens"), seen.pop("chat"), seen.pop("errors")
    assert_greedy(tiny[0], [1, 2], tokens, allowed=300)
    assert (len(tokens), len(chat)) == (5, 5)
    assert [x.split(":")[0] for x in errors] == ["NOT_FOUND", "INVALID_ARGUMENT", "UNAUTHENTICATED"]
    assert seen == {
        "logprobs": [[token, 2] for token in tokens],
        "json": "owl",
        "inputs": {"query": "vector"},
        "items": ["b", "c"],
        "sources": ["replacement", "file"],
        "workers": 1,
        "asyncio": {"items": ["a", "b", "d"], "tokens": tokens, "chat": chat, "model": "tiny"},
        "tenants": [],
    }


def test_the_packages_share_no_file_and_the_servers_modules_come_first(
    environment, server_wheel, client_wheel, tmp_path
):
    python, packages = environment
    code = "import volery.client as x, volery.protos as y; print(x.__file__, y.__file__, sep='\\n')"

    def imported_from(*flags):
        lines = run(python, *flags, "-c", code, cwd=packages).splitlines()
        return {Path(line).resolve().parents[1] for line in lines}

    assert not files_of(server_wheel) & files_of(client_wheel)
    shutil.unpack_archive(server_wheel, packages, "zip")
    assert imported_from("-I") == {packages / "volery"}
    for name in files_of(server_wheel):
        (packages / name).unlink()
    # With -S no .pth file is read, as after `pip install --target`.
    assert imported_from("-I") == imported_from("-S") == {packages / "volery_client/volery"}


def test_a_type_checker_sees_the_clients_annotations(environment, tmp_path):
    code = "import volery.client as x; reveal_type(x.Client().generate('').logprobs[0].token_id)"
    flags = "--python-executable", environment[0], "-c", code
    assert re.search(
        r'is "(builtins\.)?int"', run(sys.executable, "-m", "mypy", *flags, cwd=tmp_path)
    )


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
