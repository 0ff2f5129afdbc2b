"""Makes the scheduler that the settings describe."""

import math
from collections.abc import Callable

from volery.workers.engine.scheduling.feather.queue import FeatherQueue
from volery.workers.engine.scheduling.feather.stopping import (
    Bandit,
    FixedRule,
    QLearning,
    StopPolicy,
)
from volery.workers.engine.scheduling.overtaking import Overtaking
from volery.workers.engine.scheduling.queue import FcfsQueue, Queue
from volery.workers.engine.scheduling.scheduler import Scheduler
from volery.workers.engine.scheduling.shares import FairShares
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.tiers.planner import Tiers
from volery.workers.options import EngineOptions


def make_scheduler(
    options: EngineOptions,
    blocks: BlockManager,
    clock: Callable[[], float],
    *,
    max_running: int,
    max_step_tokens: int,
    on_gpu: bool = False,
    adapter_slots: int = 0,
    tiers: Tiers | None = None,
) -> Scheduler:
    in_order, max_wait_s = options.batching == "fcfs", options.max_wait_s or math.inf
    return Scheduler(
        blocks,
        make_queue(options, blocks, clock, on_gpu),
        max_running,
        max_step_tokens,
        FairShares(clock, options.share_wait_s),
        adapter_slots,
        None if in_order else Overtaking(clock, max_wait_s),
        tiers,
    )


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
