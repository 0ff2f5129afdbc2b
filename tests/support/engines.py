import os
import random

from volery.workers import Engine, EngineOptions, SamplingParams
from volery.workers.engine.speculation.costs import Prices

DEVICE = os.environ.get("VOLERY_TEST_DEVICE", "cpu")
BLOCK = 4
TOKENS = 300  # the ids that the tokenizer has


def options(**settings):
    usual = {"device": DEVICE, "dtype": "float32", "block_size": BLOCK, "kv_tokens": 1024}
    usual["speculate"] = "off"  # or the number of steps would depend on their times
    return EngineOptions(**usual | settings)


def load(folder, **settings):
    return Engine.load(folder, options(**settings))


def greedy(max_tokens, **params):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | params, max_tokens=max_tokens)


def ids(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def assert_idle(engine):
    usage = engine.usage()
    assert (usage.running, usage.waiting, usage.kv_blocks_in_use, engine.busy) == (0, 0, 0, False)


def eager(engine, token=0.01):
    """Drafts cost next to nothing, whatever this machine's times are."""
    engine.speculator.costs.prices = lambda _: Prices(0, 0, token, token)
    engine.speculator._rests = lambda: False
    return engine
