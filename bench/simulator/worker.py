"""A simulated worker: the real scheduler, blocks and tiers, with times in place of tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from volery.bench.simulator.step_costs import CopyCosts, StepCosts
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.request import KvPeer
from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.frames import Place, Welcome
from volery.workers.engine.scheduling.batching import make_scheduler
from volery.workers.engine.scheduling.output import SchedulerOutput
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.tiers.copies import Copy
from volery.workers.kv.tiers.planner import Tiers
from volery.workers.kv.tiers.tier import Tier
from volery.workers.options import EngineOptions


@dataclass(frozen=True, kw_only=True)
class Hardware:
    speeds: Collection[float]  # one for each worker; `costs` are those of speed 1
    kv_tokens: int
    block_size: int
    step_tokens: int = 8192
    options: EngineOptions = field(default_factory=EngineOptions)  # for batching and max_running
    costs: StepCosts = field(default_factory=StepCosts)
    host_kv_tokens: int = 0
    disk_kv_tokens: int = 0
    copy_costs: CopyCosts = field(default_factory=CopyCosts)

    @property
    def num_blocks(self) -> int:
        return self.kv_tokens // self.block_size

    @property
    def tier_blocks(self) -> dict[Place, int]:
        sizes = {Place.HOST: self.host_kv_tokens, Place.DISK: self.disk_kv_tokens}
        return {at: x // self.block_size for at, x in sizes.items() if x >= self.block_size}

    def fits(self, row: Row) -> bool:
        return row.input_length + row.output_length <= self.num_blocks * self.block_size

    def uncached_seconds(self, trace: Trace) -> float:
        """How long the trace would take at full capacity, with no cache hits."""
        limits = self.kv_tokens, self.options.max_running, self.step_tokens
        work = sum(self.costs.uncached(row, *limits) for row in trace.rows if self.fits(row))
        return work / sum(self.speeds)


class Worker:
    def __init__(
        self, name: str, speed: float, hardware: Hardware, clock: Callable[[], float]
    ) -> None:
        size, options = hardware.block_size, hardware.options
        blocks = BlockManager(hardware.num_blocks, size)
        tiers = {place: Tier(place, count) for place, count in hardware.tier_blocks.items()}
        self.tiers = Tiers(blocks, tiers, b"simulated", clock) if tiers else None
        self.scheduler = make_scheduler(
            options,
            blocks,
            clock,
            max_running=options.max_running,
            max_step_tokens=hardware.step_tokens,
            tiers=self.tiers,
        )
        limits, peer = ModelLimits(0, 2**31, blocks.num_blocks * size), KvPeer(name, 0, "")
        self.about = Welcome(limits, {}, size, hardware.step_tokens, peer=peer if tiers else None)
        self.name, self.speed = name, speed
        self.inbox: list[Sequence] = []
        self.ended_copies: list[Copy] = []
        self.step: tuple[SchedulerOutput, float] | None = None  # with its seconds
        self._hardware, self._clock = hardware, clock
        self._free_at: dict[str, float] = {}  # for each link

    def time_copy(self, copy: Copy, peer: "Worker | None") -> float:
        """The seconds until it has ended. Each link carries one copy at a time, each way."""
        costs, now = self._hardware.copy_costs, self._clock()
        copy.seconds = costs.seconds(copy, self._hardware.block_size)
        links = [(self, "from the pool" if copy.source is Place.DEVICE else "to the pool")]
        if Place.DISK in (copy.source, copy.target):
            links = [(self, "disk")]
        elif peer:
            links = [(self, "network in"), (peer, "network out")]
        start = max(now, *(worker._free_at.get(link, 0) for worker, link in links))
        for worker, link in links:
            worker._free_at[link] = start + copy.seconds
        return start + copy.seconds - now

    def end_copy(self, copy: Copy, peer: "Worker | None") -> None:
        """What its source has lost meanwhile is missing."""
        tiers = list(peer.tiers.tiers.values()) if peer and peer.tiers else []
        for item in copy.items:
            key = item.entry.label.key
            if peer and not any(tier.ready(key) for tier in tiers):
                break
            if item.is_intact():
                copy.arrived.add(key)
        self.ended_copies.append(copy)
