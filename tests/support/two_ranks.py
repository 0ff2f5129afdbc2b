"""Two tensor-parallel ranks over gloo, with graphs whose replay calls what was recorded again.

Each rank needs a process of its own, as torch's process group is global.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from volery.workers import Engine
from volery.workers.distributed.group import Rendezvous, TensorParallelGroup
from volery.workers.engine.execution.runner import ModelRunner
from volery.workers.models.loader import load_model

from support.capture import record_call
from support.engines import eager, greedy, options

HOST = "127.0.0.1"
OPTIONS = options(device="cpu", max_running=4, max_step_tokens=16)


def lead(folder, prompt, wrong=False, drafts=False):
    """Prints the tokens. With `wrong`, the other rank's replays add nothing to the sums."""
    with _leading("follow", folder, wrong) as (rendezvous, listener):
        model = _load(folder, rendezvous, 0, listener)
        own = replace(OPTIONS, speculate=folder if drafts else "off")
        engine = Engine(model.decoder, model.vocabulary, own)
        engine.runner.use_graphs(record_call)
        (output,) = (eager(engine) if drafts else engine).generate([prompt], greedy(8))
        print(engine.usage().accepted_draft_tokens, output.token_ids, sep="\n")


def lead_each(folders, prompts):
    """Prints each model's tokens and logprobs, from a pool that is cold and then warm."""
    with _leading("follow_each", folders) as (rendezvous, listener):
        tp_group, results = _join(rendezvous, 0, listener), []
        for folder in folders:
            model = load_model(folder, OPTIONS, tp_group)
            engine = Engine(model.decoder, model.vocabulary, OPTIONS)
            outputs = [
                x for _ in range(2) for x in engine.generate(prompts, greedy(12, logprobs=0))
            ]
            results.append([(x.token_ids, x.logprobs, x.cached_tokens) for x in outputs])
            tp_group.announce(torch.full([7], -1))  # see `or_stop`
        print(json.dumps(results))


@contextlib.contextmanager
def _leading(function, *arguments):
    """The other rank runs the function meanwhile. Afterwards this process ends as a Ray actor does,
    with no finalisation: a thread of gloo's that then wanted the GIL, to free the last collective's
    tensor, would abort it."""
    listener = socket.create_server((HOST, 0))
    rendezvous = Rendezvous(HOST, listener.getsockname()[1], 2)
    code = f"from support.two_ranks import *; {function}{(rendezvous, *arguments)!r}"
    other = subprocess.Popen([sys.executable, "-c", code])
    try:
        yield rendezvous, listener
    finally:
        other.kill()
    sys.stdout.flush()
    os._exit(0)


def follow_each(rendezvous, folders):
    tp_group = _join(rendezvous, 1)
    announce = tp_group.announce

    def or_stop(header):
        announce(header)
        if header[0] < 0:
            raise EOFError

    tp_group.announce = or_stop
    for folder in folders:
        with contextlib.suppress(EOFError):
            ModelRunner(load_model(folder, OPTIONS, tp_group).decoder, OPTIONS).follow()


def follow(rendezvous, folder, wrong):
    decoder = _load(folder, rendezvous, 1).decoder
    all_reduce = decoder.tp_group.all_reduce

    def without_its_part(run):
        with mock.patch.object(decoder.tp_group, "all_reduce", lambda x: all_reduce(x.zero_())):
            run()

    runner = ModelRunner(decoder, OPTIONS)
    runner.use_graphs(lambda run: record_call(partial(without_its_part, run) if wrong else run))
    runner.follow()


def _load(folder, rendezvous, rank, listener=None):
    return load_model(folder, OPTIONS, _join(rendezvous, rank, listener))


def _join(rendezvous, rank, listener=None):
    torch.set_num_threads(1)
    return TensorParallelGroup(rendezvous, rank, HOST, False, lambda: os._exit(1), listener)
