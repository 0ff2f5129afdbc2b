"""Makes the waiting queue that the `batching` setting names."""

import math
from collections.abc import Callable

from volery.workers.engine.scheduling.feather.queue import FeatherQueue
from volery.workers.engine.scheduling.feather.stopping import (
    Bandit,
    FixedRule,
    QLearning,
    StopPolicy,
)
from volery.workers.engine.scheduling.queue import FcfsQueue, Queue
from volery.workers.kv.blocks import BlockManager
from volery.workers.options import EngineOptions


def make_queue(
    options: EngineOptions, blocks: BlockManager, clock: Callable[[], float], on_gpu: bool = False
) -> Queue:
    """The learners start from the authors' rule where their measurements apply: on a GPU that
    reads a shared prefix again for each sequence. Elsewhere mixing is cheap, and they start by
    adding."""
    if options.batching == "fcfs":
        return FcfsQueue()
    policy: StopPolicy = FixedRule()
    if options.batching != "rule":
        prior = policy if on_gpu and not options.shared_attention else None
        policy = Bandit(prior) if options.batching == "bandit" else QLearning(prior)
    return FeatherQueue(blocks, policy, clock, options.max_wait_s or math.inf)
