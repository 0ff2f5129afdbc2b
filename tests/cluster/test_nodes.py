"""A real Ray with two nodes: a redeployment and the loss of a node, both under load."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from volery.client import Client

from support.engines import TOKENS, ids
from support.oracle import assert_greedy
from support.paths import TESTS
from support.servers import eventually


def test_no_request_fails_in_a_redeployment_or_when_the_second_node_is_lost(tiny, fence, tmp_path):
    command = [sys.executable, "-m", "support.two_nodes", tiny[1], tmp_path]
    env = os.environ | fence.env | {"PYTHONPATH": str(TESTS)}
    done, replies, pipe = threading.Event(), [], subprocess.PIPE

    def order(line):
        print(line, file=nodes.stdin, flush=True)
        return json.loads(nodes.stdout.readline())

    def keep_asking(seed):
        while not done.wait(0.3):
            pieces = list(
                client.stream(ids(9, seed), temperature=0, max_tokens=100, ignore_eos=True)
            )
            replies.append((seed, tuple(x for piece in pieces for x in piece.token_ids)))

    def workers():
        return {worker.id for worker in Client(address).status().workers}

    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as nodes,
        Client(address := order("deploy")) as client,
        ThreadPoolExecutor(2) as threads,
    ):
        try:
            first = eventually(lambda: len(found := workers()) == 2 and found)
            load = [threads.submit(keep_asking, seed) for seed in range(2)]
            order("deploy")
            eventually(lambda: len(workers() - first) == 2, seconds=120)
            order("lose the second node")
            eventually(lambda: len(workers()) == 1, seconds=60)
            served = len(replies)
            eventually(lambda: len(replies) > served + 4 or any(x.done() for x in load))
        finally:
            done.set()
        assert [each.exception() for each in load] == [None, None]
    for seed, tokens in set(replies):
        assert len(tokens) == 100
        assert_greedy(tiny[0], ids(9, seed), tokens, allowed=TOKENS)
    assert fence.attempts() == {"loopback"}
