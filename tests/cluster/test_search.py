"""The search example on a real Ray, whose processes are killed while its catalogue changes."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from volery.client import Client, VoleryError
from volery.cluster.home import admin_key

from support.models import REAL_MODEL
from support.pipelines import EXAMPLES
from support.processes import Served
from support.servers import eventually

EVERY_ITEM = """
name: every_item
inputs: {query: {type: vector, default: [1]}}
catalogues: {items: {file: items.csv, fields: {batch: number, vector: vector}}}
nodes: {found: {kind: nearest, catalogue: items, vector: query, field: vector, k: 10000}}
outputs: {batches: found.batch}
"""
BATCH = 20


def test_what_was_acknowledged_outlives_kills_and_a_stop_and_nothing_is_there_in_part(tmp_path):
    (tmp_path / "items.csv").write_text("item,batch,vector\nfirst,-1,1\n")
    (tmp_path / "every_item.yaml").write_text(EVERY_ITEM)
    flags = "--ledger", tmp_path / "ledger.db", "--compile", "off", "--no-dashboard", "--workers", 1
    flags += "--kv-tokens", 2048
    numbers, acknowledged = itertools.count(), []

    def upsert_until_it_fails(client):
        with contextlib.suppress(VoleryError):
            for number in itertools.islice(numbers, 200):
                rows = [
                    {"item": f"{number}-{i}", "batch": number, "vector": [1]} for i in range(BATCH)
                ]
                client.upsert_items("every_item", rows, timeout=60)
                acknowledged.append(number)

    def kill_meanwhile(client, pid):
        with ThreadPoolExecutor() as threads:
            upserting, enough = threads.submit(upsert_until_it_fails, client), len(acknowledged) + 5
            eventually(lambda: len(acknowledged) >= enough, 60)
            os.kill(pid, signal.SIGKILL)
        upserting.result()

    with (
        Served(REAL_MODEL, *flags) as served,
        Client(served.address, admin_key(), retry_s=180) as client,
    ):
        client.deploy(tmp_path / "every_item.yaml")
        kill_meanwhile(client, served.router().pid)
        client.run("every_item")
        kill_meanwhile(client, client.status().workers[0].pid)
        assert served.press_ctrl_c() == 0

    with (
        Served(REAL_MODEL, *flags, "--pipeline", EXAMPLES / "search.yaml") as served,
        Client(served.address) as client,
    ):
        sizes = Counter(client.run("every_item")["batches"])
        assert sizes.pop(-1) == 1
        assert (sizes.keys() >= {*acknowledged}, {*sizes.values()}) == (True, {BATCH})

        script = [sys.executable, EXAMPLES / "answer.py", "Where do puffins nest?", served.address]
        answer = subprocess.check_output(script, text=True)
        assert ("burrows" in answer, "(from puffin, " in answer) == (True, True)
        found = client.run("search", question="Where do puffins nest?", topics=["food"])
        assert {*found["ids"]} < {"bread", "tea", "onion", "rice"}
