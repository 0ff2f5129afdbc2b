"""Catalogues' changes and deployments, through a router, its ledger and workers."""

import asyncio
import contextlib
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from volery.client import AsyncClient, Client, VoleryError
from volery.common.pipelines.catalogue import parse_catalogue
from volery.protos.api.errors import Unavailable
from volery.protos.pipeline.messages import CatalogueFile
from volery.protos.pipeline.schema import Catalogue
from volery.router.fleet import fleet
from volery.router.fleet.link import WorkerLink
from volery.router.updates import operations
from volery.router.updates.changes import read_changes
from volery.router.updates.store import Store
from volery.workers.serving import updates
from volery.workers.serving.pipeline_loader import PipelineLoader

from support.encoders import saved_encoder
from support.oracle import assert_greedy
from support.processes import volery
from support.servers import ADMIN_KEY, LocalCluster, eventually

SHOP = """
name: shop
inputs:
  query: {type: vector, default: [1, 0]}
catalogues:
  goods: {file: goods.csv, item: sku, fields: {price: number, vector: vector}}
nodes:
  found: {kind: nearest, catalogue: goods, vector: query, field: vector, k: 1000}
outputs: {items: found.items, prices: found.price}
"""
DEARER = (
    SHOP.partition("outputs")[0]
    + """
  dear:
    kind: python
    function: rules.py:tenfold
    arguments: {prices: found.price}
    returns: numbers
    each: found.price
outputs: {items: found.items, prices: dear}
"""
)
RULES = "def tenfold(prices: list[float]) -> list[float]: return [10 * x for x in prices]"


def rows(**prices):
    return [{"sku": x, "price": y, "vector": np.array([1, 0.1 * y])} for x, y in prices.items()]


def write_goods(file, **prices):
    file.write_text("sku,price,vector\n" + "".join(f"{x},{y},1 {y}\n" for x, y in prices.items()))
    return file


@pytest.fixture
def file(tmp_path):
    write_goods(tmp_path / "goods.csv", a=1, b=2)
    (tmp_path / "shop.yaml").write_text(SHOP)
    return tmp_path / "shop.yaml"


@pytest.fixture
def start(tiny, file, tmp_path):
    @contextlib.contextmanager
    def start(workers=2, pipelines=(file,), ledger=str(tmp_path / "ledger.db")):
        with (
            LocalCluster(tiny[1], workers, pipelines, ledger=ledger) as cluster,
            Client(cluster.address, ADMIN_KEY, retry_s=0) as client,
        ):
            yield cluster, client

    return start


def goods(client):
    """What every worker has."""
    replicas = [x for w in client.status().workers for x in w.pipelines if x.name == "shop"]
    result = client.run("shop")
    assert {x.catalogues[0].version for x in replicas} == {result.catalogues["goods"]}
    return dict(zip(result["items"], result["prices"], strict=True))


def test_changes_outlive_a_full_stop_and_lie_on_the_file_as_it_is_then(start, file, location):
    with start(ledger=location) as (cluster, client):
        client.upsert_items("shop", rows(b=5, c=3, d=4))
        client.delete_items("shop", ["a", "d", "unknown"])
        last = client.upsert_items("shop", rows(d=6))
        assert (last.items, last.source) == (3, "file with changes")
        cluster.add_worker()
        assert goods(client) == {"b": 5, "c": 3, "d": 6}
    with start(1, ledger=location) as (cluster, client):
        assert client.run("shop").catalogues == {"goods": last.version}
        write_goods(file.parent / "goods.csv", a=7, b=7, e=7)
        cluster.add_worker()
        assert goods(client) == {"b": 5, "c": 3, "d": 6, "e": 7}
        client.replace_catalogue("shop", write_goods(file.parent / "new.csv", a=8, f=8))
        client.upsert_items("shop", rows(f=9))
    with start(1, ledger=location) as (cluster, client):
        assert goods(client) == {"a": 8, "f": 9}
        assert client.reset_catalogue("shop").source == "file"
        assert goods(client) == {"a": 7, "b": 7, "e": 7}
        assert client.delete_items("shop", file.parent / "goods.csv").items == 0
        assert goods(client) == {}


def test_a_bad_change_names_its_line_and_changes_nothing(start, file):
    (bad := file.parent / "bad.csv").write_text("sku,price,vector\nc,1,1 2\nd,dear,1 2\n")
    (large := file.parent / "large.txt").write_text("a\n" * 200_000)
    with start() as (_, client):
        for change, items, problem in [
            (client.upsert_items, bad, "bad.csv, line 3: price must be a number"),
            (client.upsert_items, [{"sku": "c", "price": 1}], "line 1: has no key vector"),
            (client.upsert_items, [{"sku": "c", "price": 1, "vector": [1]}], "has 1 numbers"),
            (client.upsert_items, [], "has no items"),
            (client.delete_items, large, "over 100,000 lines"),
        ]:
            with pytest.raises(VoleryError, match=f"INVALID_ARGUMENT: .*{problem}"):
                change("shop", items)
        assert goods(client) == {"a": 1, "b": 2}
    with start(1) as (_, client):
        assert goods(client) == {"a": 1, "b": 2}


@pytest.mark.parametrize("step", ["stage", "commit"])
def test_a_worker_that_dies_in_an_upsert_loses_none_of_it(start, monkeypatch, step):
    real = WorkerLink.update

    async def dying(link, action, *arguments, **size):
        if (link.id, action) == ("w0", step):
            cluster.endpoints[0] = None
            link.close()
        return await real(link, action, *arguments, **size)

    with start() as (cluster, client):
        monkeypatch.setattr(WorkerLink, "update", dying)
        client.upsert_items("shop", rows(a=3, c=4))
        cluster.add_worker()
        assert goods(client) == {"a": 3, "b": 2, "c": 4}


@pytest.mark.parametrize("stored", [False, True])
def test_a_change_whose_commit_is_in_doubt_ends_up_whole_or_absent(start, monkeypatch, stored):
    real = Store.write

    def write(*arguments):
        if stored:
            real(*arguments)
        raise Unavailable("the ledger went away")

    with start() as (cluster, client):
        monkeypatch.setattr(Store, "write", write)
        with pytest.raises(VoleryError, match="went away"):
            client.upsert_items("shop", rows(a=3, c=4))
        cluster.restart_router()
        with Client(cluster.address) as later:
            assert goods(later) == ({"a": 3, "b": 2, "c": 4} if stored else {"a": 1, "b": 2})


def test_a_second_cluster_on_the_same_ledger_follows(start):
    with start(1) as (_, one), start(1) as (_, other):
        one.upsert_items("shop", rows(c=3))
        other.upsert_items("shop", rows(d=4))
        assert goods(other) == {"a": 1, "b": 2, "c": 3, "d": 4}
        eventually(lambda: "d" in one.run("shop")["items"])


def test_stored_items_that_no_longer_fit_stop_only_their_pipeline_and_are_kept(start, file):
    with start(1) as (_, client):
        client.upsert_items("shop", rows(c=3))
    (file.parent / "goods.csv").write_text("sku,price,vector,size\na,1,1 1,9\n")
    file.write_text(SHOP.replace("price: number", "price: number, size: number"))
    with start(1) as (_, client):
        with pytest.raises(VoleryError, match=r"pipeline shop: the stored upserts .* no key size"):
            client.run("shop")
        assert "no key size" in client.status().workers[0].pipelines[0].problem
        assert client.generate([1], max_tokens=1).token_ids
        file.write_text(
            SHOP.replace("price: number", "price: number, size: {type: number, default: 0}")
        )
        client.deploy(file)
        assert goods(client) == {"a": 1, "c": 3}


def test_each_of_two_catalogues_that_no_longer_fit_can_be_reset(start, file):
    more = "  more: {file: goods.csv, item: sku, fields: {price: number, vector: vector}}\nnodes:\n"
    more += "  other: {kind: nearest, catalogue: more, vector: query, field: vector, k: 1}"
    file.write_text(
        SHOP.replace("nodes:", more).replace("outputs: {", "outputs: {x: other.items, ")
    )
    with start(1) as (_, client):
        for name in ("goods", "more"):
            client.upsert_items("shop", rows(c=3), catalogue=name)
    (file.parent / "goods.csv").write_text("sku,price,vector,size\na,1,1 1,9\n")
    file.write_text(file.read_text().replace("price: number", "price: number, size: number"))
    with start(1) as (_, client):
        with pytest.raises(VoleryError, match="is stored, but"):
            client.reset_catalogue("shop", catalogue="more")
        with pytest.raises(VoleryError, match="no key size"):
            client.run("shop")
        client.reset_catalogue("shop", catalogue="goods")
        assert goods(client) == {"a": 1}


def test_one_row_may_stand_alone_and_the_last_of_repeats_counts(start):
    with start(1) as (cluster, client):
        client.upsert_items("shop", [*rows(c=3, d=4), *rows(c=5)])
        client.delete_items("shop", {"sku": "a"})
        assert goods(client) == {"b": 2, "c": 5, "d": 4}
        cluster.add_worker()
        assert goods(client) == {"b": 2, "c": 5, "d": 4}


def test_a_semantic_id_that_is_a_field_too_is_stored_so_that_it_reads_again():
    declared = Catalogue(file="a.csv", semantic_id="sid", fields={"sid": "text"})
    (change,) = read_changes(declared, CatalogueFile("a.csv", b"item,sid\na,12 7"), deletes=False)
    stored = parse_catalogue(declared, "a.jsonl", change.content)
    assert (stored.semantic_ids, stored.fields) == ([[12, 7]], {"sid": ["12 7"]})


def test_a_worker_that_read_the_file_first_and_joins_last_reads_it_again(start, file):
    with start(1) as (cluster, client):
        late, cluster.endpoints[0] = cluster.endpoints[0], None
        cluster.restart_router()
        write_goods(file.parent / "goods.csv", e=7)
        cluster.add_worker()
        cluster.endpoints[0] = late
        with Client(cluster.address) as client:
            eventually(lambda: len(client.status().workers) == 2)
            assert goods(client) == {"e": 7}


def test_a_slow_deployment_keeps_out_no_worker_and_spoils_no_upsert(start, file, monkeypatch):
    began, go_on, real = threading.Event(), threading.Event(), PipelineLoader.load

    def load(*arguments):
        began.set()
        go_on.wait(60)
        return real(*arguments)

    def reading(*arguments):
        has_read.set()
        return read_changes(*arguments)

    has_read = threading.Event()
    monkeypatch.setattr(PipelineLoader, "load", load)
    monkeypatch.setattr(operations, "read_changes", reading)
    monkeypatch.setattr(fleet, "ADMISSION_S", 0.2)
    size = "price: number, size: {type: number, default: 0}"
    (sized := file.with_name("sized.yaml")).write_text(SHOP.replace("price: number", size))
    with start(1) as (cluster, client), ThreadPoolExecutor() as threads:
        (file.parent / "goods.csv").write_text("sku,price,vector,size\na,1,1 1,9\n")
        deploying = threads.submit(client.deploy, sized)
        assert began.wait(30)
        upserting = threads.submit(client.upsert_items, "shop", [rows(c=3)[0] | {"size": 5}])
        assert has_read.wait(30)
        cluster.add_worker()
        assert (len(client.status().workers), deploying.done()) == (2, False)
        go_on.set()
        deploying.result()
        with pytest.raises(VoleryError, match=r"UNAVAILABLE: .*just been replaced"):
            upserting.result()
        eventually(lambda: not client.status().workers[1].pipelines[0].problem)
        assert goods(client) == {"a": 1}


def test_a_load_that_never_ends_is_given_up(start, file, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(PipelineLoader, "load", lambda *_: ended.wait(60) and None)
    monkeypatch.setattr(updates, "MAX_STAGING_S", 0.1)
    with start(1) as (_, client):
        with pytest.raises(VoleryError, match=r"took over 0\.1 s"):
            client.deploy(file)
        ended.set()
        assert goods(client) == {"a": 1, "b": 2}


def test_a_deployment_brings_its_files_lasts_and_interrupts_nothing(start, file, tiny):
    done, texts = threading.Event(), []

    def keep_asking():
        while not done.is_set():
            texts.append(client.generate([1, 2], temperature=0, max_tokens=40, ignore_eos=True))
            assert client.run("shop")["prices"] in ([1, 2], [10, 20])

    (file.parent / "rules.py").write_text(RULES)
    with start(pipelines=()) as (cluster, client), ThreadPoolExecutor() as threads:
        assert client.deploy(file).inputs == {"query": "vector"}
        asking = threads.submit(keep_asking)
        try:
            for old, new, problem in [
                ("k: 1000", "k: 0", "nodes.found.k"),
                ("price: number", "price: number, size: number", "no header names"),
                ("py:tenfold", "py:absent", "cannot load"),
            ]:
                file.write_text(DEARER.replace(old, new))
                with pytest.raises(VoleryError, match=f"INVALID_ARGUMENT: .*{problem}"):
                    client.deploy(file)
                assert goods(client) == {"a": 1, "b": 2}
            file.write_text(DEARER)
            client.deploy(file)
            assert goods(client) == {"a": 10, "b": 20}
            eventually(lambda: texts)
        finally:
            done.set()
        asking.result()
        with Client(cluster.address) as stranger, pytest.raises(VoleryError, match="admin key"):
            stranger.deploy(file)
    (tokens,) = {tuple(x.token_ids) for x in texts}
    assert_greedy(tiny[0], [1, 2], list(tokens), allowed=300)

    for name in ("shop.yaml", "goods.csv", "rules.py"):
        (file.parent / name).unlink()
    with start(1, pipelines=()) as (_, client):
        assert goods(client) == {"a": 10, "b": 20}
        client.undeploy("shop")
        assert client.status().pipelines == client.status().workers[0].pipelines == []
        with pytest.raises(VoleryError, match="NOT_FOUND"):
            client.undeploy("shop")


def test_a_deployed_pipelines_model_is_loaded_and_goes_with_it(start, file, tmp_path):
    saved_encoder(tmp_path / "bert", "bert")
    (other := tmp_path / "other.yaml").write_text(
        """
        name: shop
        inputs: {input: {type: texts, max_items: 2}}
        nodes:
          texts: {kind: template, text: "{input}", max_tokens: 9}
          vectors: {kind: embed, prompt: texts, model: ./bert}
        outputs: {embeddings: vectors}
        """
    )
    with start(1) as (cluster, client):
        client.upsert_items("shop", rows(c=3))
        client.deploy(other)
        assert (
            len(cluster.openai().embeddings.create(model="shop", input="a").data[0].embedding) == 48
        )
        model = weakref.ref(cluster.workers[0]._replica.pipelines["shop"].plan.networks["vectors"])
        client.undeploy("shop")
        assert goods(client) == {"a": 1, "b": 2, "c": 3}
        eventually(lambda: model() is None, 5)


def test_the_commands_and_the_async_client(start, file, monkeypatch):
    async def change():
        async with AsyncClient(cluster.address, ADMIN_KEY) as own:
            await own.deploy(file)
            await own.upsert_items("shop", rows(x=1, y=1))
            await own.delete_items("shop", ["x"])
            assert goods(client) == {"a": 1, "b": 2, "y": 1}
            await own.reset_catalogue("shop")
            await own.undeploy("shop")

    def command(*words):
        return volery(*words, "--address", cluster.address)

    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    more = write_goods(file.parent / "more.csv", c=3)
    with start(1) as (cluster, client):
        asyncio.run(change())
        assert (
            json.loads(command("catalogue", "shop", more, "--upsert", "--json").stdout)["items"]
            == 3
        )
        deployed = command("deploy", file)
        assert (deployed.stdout, "--reset" in deployed.stderr) == ("shop: deployed\n", True)
        assert "2 items" in command("catalogue", "shop", more, "--delete").stdout
        assert "either a file or --reset" in command("catalogue", "shop").stderr
        assert command("deploy", "--remove", "shop").stdout == "shop: removed\n"
