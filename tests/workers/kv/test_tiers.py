"""Real pages through the host, the disk and a peer."""

import errno
import shutil
import socket
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from volery.protos.wire.frames import Bequest, Place
from volery.workers import Request, SamplingParams, SetupError
from volery.workers.kv.tiers import peers
from volery.workers.kv.tiers.stores import DeviceStore

from support.engines import TOKENS, assert_idle, drain, greedy, ids, load
from support.models import FAMILIES, HYBRIDS, random_model, save
from support.oracle import assert_greedy

SEEDED = SamplingParams(seed=3, temperature=1, max_tokens=9, ignore_eos=True)
PROMPT = ids(45)


def settled(engine):
    while engine.has_work:
        engine.step()
    return engine


def ask(engine, prompt=PROMPT, params=SEEDED, **fields):
    """The tokens, and how many of the prompt's were cached."""
    engine.scheduler._speed.tokens_per_s = 1  # or a tiny model would rather compute
    engine.add(Request("asked", prompt, params, **fields))
    outputs = drain(engine)
    settled(engine)
    return [x.token_ids[0] for x in outputs], outputs[0].cached_tokens


def empty_the_pool(engine):
    blocks = engine.scheduler.blocks
    for pages in {blocks._pages, getattr(blocks, "_extra_pages", blocks._pages)}:
        pages.free(pages.take(pages.count))
        pages.holders[:] = [0] * pages.count
    for tensor in engine.runner.cache.paged_tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def files(folder):
    return sorted(x for x in folder.glob("v1-*/*/*"))


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", *HYBRIDS])
def test_tokens_are_the_same_from_the_host_the_disk_and_a_peer(family, tmp_path, name):
    model, folder = family(name)
    first = load(folder, host_kv_tokens=8192, disk_kv=str(tmp_path), overlap=True)
    answer, _ = ask(first)
    turn = [*PROMPT, *answer, 7, 8]

    def check(engine, source, peer=None):
        empty_the_pool(engine)
        tokens, cached = ask(engine, turn, greedy(9), peer=peer and peer._replace(blocks=13))
        assert_greedy(model, turn, tokens, TOKENS)
        assert (cached, engine.transfers.tiers.num_loaded) == (52, {source: 52})
        empty_the_pool(engine)
        assert ask(engine, peer=peer and peer._replace(blocks=11)) == (answer, 44)
        assert_idle(engine)

    server = first.transfers.serve("127.0.0.1")
    check(load(folder, host_kv_tokens=8192), Place.PEER, server.peer)
    server.close()
    check(first, Place.HOST)
    first.close()
    check(load(folder, disk_kv=str(tmp_path)), Place.DISK)


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_a_rounded_cache_comes_back_as_it_was(tiny, kv_dtype):
    engine = load(tiny[1], host_kv_tokens=512, kv_dtype=kv_dtype)
    answer, _ = ask(engine)
    empty_the_pool(engine)
    assert ask(engine) == (answer, 44)


def test_a_preempted_sequence_loads_what_it_had(tiny):
    engine = load(tiny[1], kv_tokens=96, host_kv_tokens=1024, max_step_tokens=512)
    prompts, collect = [ids(30, i) for i in range(3)], engine.transfers.collect

    def collect_all(wait=False):  # or a tiny model's steps could outrun the copies
        while engine.transfers._num_under_way:
            collect(wait=True)

    engine.transfers.collect = collect_all
    for prompt, output in zip(prompts, engine.generate(prompts, greedy(60)), strict=True):
        assert_greedy(tiny[0], prompt, output.token_ids, TOKENS)
    assert engine.usage().preemptions
    assert engine.transfers.tiers.num_loaded[Place.HOST]


@pytest.fixture
def written(tiny, tmp_path):
    """The answer of an engine that has left its disk tier in tmp_path."""
    engine = load(tiny[1], disk_kv=str(tmp_path))
    answer, _ = ask(engine, namespace=b"ours")
    engine.close()
    return answer


def flip_a_bit(file, _):
    (data := bytearray(file.read_bytes()))[100] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda file, _: file.write_bytes(file.read_bytes()[:-1]),
    "longer": lambda file, _: file.write_bytes(file.read_bytes() + b"0"),
    "empty": lambda file, _: file.write_bytes(b""),
    "another's contents": lambda file, other: shutil.copy(other, file),
    "gone": lambda file, _: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_a_miss_and_is_written_again(tiny, tmp_path, written, damage):
    engine = load(tiny[1], disk_kv=str(tmp_path))
    labels = [x.label for x in engine.transfers.tiers.tiers[Place.DISK].entries.values()]
    damage(*(next(tmp_path.glob(f"*/*/{labels[i].key.hex()}-*")) for i in (5, 6)))
    assert ask(engine, namespace=b"ours") == (written, 20)
    empty_the_pool(engine)
    assert ask(engine, namespace=b"ours") == (written, 44)


def test_the_disk_keeps_tenants_settings_and_weights_apart(tiny, tmp_path, written):
    def cached(folder=tiny[1], namespace=b"ours", **settings):
        engine = load(folder, disk_kv=str(tmp_path), **settings)
        _, hit = ask(engine, namespace=namespace)
        engine.close()
        return hit

    tuned = random_model(**FAMILIES["llama3"])
    tuned.model.layers[0].self_attn.k_proj.weight.data[0, 0] += 1
    assert cached(save(tuned, tmp_path / "tuned")) == 0
    assert cached(namespace=b"theirs") == cached(kv_dtype="float16") == cached(block_size=8) == 0
    assert cached(shutil.copytree(tiny[1], tmp_path / "moved"), max_context=100) == 44
    assert {x.stat().st_mode & 0o077 for x in tmp_path.glob("v1-*")} == {0}


def test_a_restart_drops_what_is_unreachable_or_too_much_and_leaves_strangers_files(
    tiny, tmp_path, written
):
    (notes := files(tmp_path)[0].with_name("notes.txt")).write_text("mine")
    engine = load(tiny[1], disk_kv=str(tmp_path), disk_kv_tokens=24)
    assert len(files(tmp_path)) == 6 + 1
    assert ask(engine, namespace=b"ours") == (written, 24)
    engine.close()
    next(x for x in files(tmp_path) if "--" in x.name).unlink()  # the first block
    load(tiny[1], disk_kv=str(tmp_path))
    assert files(tmp_path) == [notes]


def test_workers_that_share_a_folder_each_have_their_own_part(tiny, tmp_path, written):
    engines = [load(tiny[1], disk_kv=str(tmp_path)) for _ in range(2)]
    assert [ask(x, namespace=b"ours") for x in engines] == [(written, 44), (written, 0)]


def test_a_full_disk_is_a_miss_and_the_tier_recovers(tiny, tmp_path, monkeypatch, caplog):
    engine, opened = load(tiny[1], disk_kv=str(tmp_path)), Path.open

    def on_full_disk(file, mode="r", *rest):
        return opened(Path("/dev/full") if mode == "wb" else file, mode, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", on_full_disk)
        answer, _ = ask(engine)
    assert ("No space left" in caplog.text, files(tmp_path)) == (True, [])
    engine.transfers.tiers.saves._paused_until[Place.DISK] = 0
    for expected in (0, 44):
        empty_the_pool(engine)
        assert ask(engine) == (answer, expected)


@pytest.fixture
def holder(tiny):
    engine = load(tiny[1], host_kv_tokens=1024)
    answer, _ = ask(engine)
    server = engine.transfers.serve("127.0.0.1")
    yield server, answer
    server.close()


def test_a_fetch_needs_the_secret_and_the_namespace(tiny, holder):
    server, answer = holder
    peer, engine = server.peer._replace(blocks=11), load(tiny[1], host_kv_tokens=1024)
    assert ask(engine, peer=peer, namespace=b"another tenant") == (answer, 0)
    assert ask(engine, peer=peer._replace(secret="0" * 64)) == (answer, 0)


@pytest.mark.parametrize("after", [0, 1, 6])
def test_a_peer_that_dies_in_mid_copy_gives_a_shorter_hit(tiny, holder, after):
    server, answer = holder
    read, left = server._read, iter(range(after, -1, -1))

    def read_until_killed(key):
        if not next(left):
            raise OSError(errno.EPIPE, "killed")
        return read(key)

    server._read = read_until_killed
    engine = load(tiny[1], host_kv_tokens=1024)
    assert ask(engine, peer=server.peer._replace(blocks=11)) == (answer, 4 * after)
    assert_idle(engine)


def test_a_silent_peer_holds_up_no_step_and_a_cancelled_fetch_leaves_nothing(
    tiny, holder, monkeypatch
):
    monkeypatch.setattr(peers, "TIMEOUT_S", 60)
    engine = load(tiny[1], host_kv_tokens=1024)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        peer = holder[0].peer._replace(port=silent.getsockname()[1], blocks=11)
        engine.add(Request("fetching", ids(45, 1), SEEDED, peer=peer))
        engine.add(Request("other", PROMPT, SEEDED))
        outputs = [x for _ in range(9) for x in engine.step()]
        assert [x.token_ids[0] for x in outputs] == holder[1]
        engine.cancel("fetching")
        assert engine.usage().kv_blocks_in_use == 12  # the copy may still write there
    assert_idle(settled(engine))


def test_a_page_that_is_reused_while_it_is_saved_is_not_kept(tiny, monkeypatch):
    engine, reused = load(tiny[1], kv_tokens=56, host_kv_tokens=1024), threading.Event()
    read = DeviceStore.read
    monkeypatch.setattr(DeviceStore, "read", lambda *x: reused.wait() and read(*x))
    (first,) = engine.generate([PROMPT], SEEDED)
    engine.generate([ids(45, 1)], SEEDED)
    reused.set()
    assert ask(settled(engine)) == (first.token_ids, 0)


def test_copies_that_change_a_page_are_told_of_and_not_used(tiny, monkeypatch, caplog):
    monkeypatch.setattr(DeviceStore, "write", lambda *_: None)
    assert not load(tiny[1], host_kv_tokens=1024).transfers
    assert "FALLING BACK to no KV tiers" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_kv_tokens": 10**10}, "host_kv_tokens 10000000000 needs .* GB, and"),
        ({"host_kv_tokens": -4}, "host_kv_tokens must be from one block"),
        ({"disk_kv_tokens": 64}, "disk_kv_tokens needs disk_kv"),
        ({"disk_kv": "/dev/null/kv"}, "disk_kv: cannot use /dev/null/kv: Not a directory"),
    ],
)
def test_a_tier_that_cannot_be_had_is_refused_by_name(tiny, settings, message):
    with pytest.raises(SetupError, match=message):
        load(tiny[1], **settings)


def test_a_step_that_is_interrupted_leaves_nothing_on_disk(tiny, tmp_path, monkeypatch):
    engine = load(tiny[1], disk_kv=str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, "run", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.generate([PROMPT], SEEDED)
    settled(engine).close()
    assert not files(tmp_path)


@pytest.mark.parametrize(("settings", "cached"), [({}, 44), ({"quantization": "int8"}, 0)])
def test_an_heir_takes_over_only_what_its_own_model_would_compute(tiny, holder, settings, cached):
    engine = load(tiny[1], host_kv_tokens=1024, **settings)
    engine.transfers.inherit(Bequest(holder[0].peer, 0, 1))
    assert bool(settled(engine).scheduler.take_changes()) == bool(cached)
    assert ask(engine)[1] == cached
