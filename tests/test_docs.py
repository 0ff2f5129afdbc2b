"""Runs the docs' `sh` and `python` blocks. A block with a title is a file, or a change to one."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from volery.cluster.flags import Parser, add_flags, settings_from_flags
from volery.cluster.preflight import preflight

from support.encoders import MINI_LM
from support.models import REAL_MODEL
from support.paths import FOLDERS, ROOT
from support.processes import Served

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
NOT_ON_THE_CLUSTER = "extending.md", "glossary.md", "kubernetes.md", "models.md"
LAST = "auction.md", "billing.md"  # from the first tenant on, every request needs a key


def blocks(name):
    """Each one's language, title and text."""
    return re.findall(r'^```(\w+)(?: title="(.*)")?\n((?s:.*?))^```', PAGES[name].read_text(), re.M)


def run(language, text, folder, **env):
    command = [sys.executable, "-c", text] if language == "python" else ["bash", "-ec", text]
    env |= {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    result = subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True
    )
    assert result.returncode == 0, f"{text}\n{result.stderr}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    for name in PAGES.keys() - NOT_ON_THE_CLUSTER:
        for _, title, text in blocks(name):
            if title:
                (folder / title).write_text(text)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    """One cluster stands for those that the pages start, whose commands are only checked."""
    flags = "--pipeline", folder / "best.yaml", "--compile", "off", "--no-dashboard"
    flags += "--embedder", MINI_LM
    with Served(REAL_MODEL, *flags, "--kv-tokens", 8192, "--ledger", ":memory:") as served:
        yield served


@pytest.mark.parametrize("name", [*sorted(PAGES.keys() - {*LAST, *NOT_ON_THE_CLUSTER}), *LAST])
def test_a_pages_examples_run(name, folder, served, monkeypatch):
    monkeypatch.chdir(folder)
    examples = [(kind, text) for kind, _, text in blocks(name) if kind in ("sh", "python")]
    assert examples
    for language, text in examples:
        for flags in re.findall(r"^volery serve (.*)", text, re.M):
            add_flags(parser := Parser())
            preflight(settings_from_flags(parser.parse_args(shlex.split(flags, comments=True))))
        text = re.sub(r"^volery serve .*", "", text, flags=re.M)
        call = r"^volery (chat|generate|run|status|deploy|(tenants|prices) \w+)"
        text = re.sub(call, rf"\g<0> --address {served.address}", text, flags=re.M)
        text = text.replace("127.0.0.1:50051", served.address)
        run(language, text.replace("127.0.0.1:8000", served.url.removeprefix("http://")), folder)


def apply(diff, file):
    text = file.read_text()
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert text.count(old) == 1, f"{file} no longer has:\n{old}"
        text = text.replace(old, new)
    file.write_text(text)


def test_the_guides_to_extending_work(tmp_path):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, tmp_path / "volery" / name)
    checks = []
    for language, title, text in blocks("extending.md"):
        file = tmp_path / "volery" / title if "/" in title else tmp_path / title
        if not title:
            checks.append(text)
        elif language == "diff":
            apply(text, file)
        else:
            file.write_text(text)
    run("sh", "python -m grpc_tools.protoc -I. --python_out=. volery/protos/volery.proto", tmp_path)
    run("python", "\n".join(checks), tmp_path)
    every_interface = ROOT / "tests/protos/api/test_sampling.py"
    run(
        "sh",
        f"python -m pytest {every_interface} -k top_n_sigma",
        tmp_path,
        PYTHONPATH=str(tmp_path),
    )


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for label, path, anchor in re.findall(
        r"\[([^]]*)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        elif path.endswith(".py") and label.startswith("`"):
            for part in label.strip("`").split("."):
                assert re.search(rf"(class|def) {part}\b", target.read_text()), label
