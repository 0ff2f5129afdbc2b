"""`volery demo`: start two workers, ask them a few things over gRPC, and stop."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from volery.client import Client, Completion
from volery.cluster.commands.query import print_stream
from volery.cluster.commands.serve import running
from volery.cluster.settings import Settings
from volery.common.hub import SMALL_MODEL
from volery.common.options import Commands
from volery.router.accounts.records import IN_MEMORY

_QUESTIONS = ("What is the capital of France?", "Explain in two sentences why the sky is blue.")
_BIRDS = ("owl", "swift", "heron", "robin", "puffin", "falcon", "wren", "albatross")


def register(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="start two workers, stream answers, run a pipeline")
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help=f"default: {SMALL_MODEL}")
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> None:
    settings = Settings(
        model=args.model,
        pipelines=(str(files("volery.examples") / "recommend.yaml"),),
        workers=2,
        gpus_per_worker=0.5,
        grpc_port=0,
        http_port=0,
        kv_tokens=8192,
        ledger=IN_MEMORY,
        dashboard=False,
    )
    with running(settings) as cluster, Client(cluster.address) as client:
        for question in _QUESTIONS:
            print(f"\n> {question}")
            print_stream(client.stream_chat(_user(question), temperature=0, max_tokens=80))
        _ask_at_once(client)
        _recommend(client, "a whale hunt")


def _ask_at_once(client: Client) -> None:
    def ask(bird: str) -> Completion:
        question = f"Describe the {bird} in one sentence."
        return client.chat(_user(question), temperature=0, max_tokens=40, stop=["\n", ". "])

    print(f"\n> {len(_BIRDS)} questions at once")
    start = time.perf_counter()
    with ThreadPoolExecutor(len(_BIRDS)) as threads:
        replies = list(threads.map(ask, _BIRDS))
    seconds = time.perf_counter() - start
    for reply in replies:
        cached = f"{reply.cached_tokens} of {reply.prompt_tokens} prompt tokens cached"
        print(f"[worker {reply.worker}, {cached}] {reply.text}")
    print(f"{sum(len(reply.token_ids) for reply in replies)} tokens in {seconds:.1f} s")


def _recommend(client: Client, query: str) -> None:
    print(f"\n> pipeline recommend, a beam search held to a catalogue: {query}")
    result = client.run("recommend", query=query)
    for item, score in list(zip(result["items"], result["scores"], strict=True))[:3]:
        print(f"{score:6.2f}  {item}")
    print(", ".join(f"{node} {seconds * 1e3:.1f} ms" for node, seconds in result.timings.items()))


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
