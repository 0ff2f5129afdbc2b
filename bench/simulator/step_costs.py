"""The simulator's stand-in for a model: how long a step takes, and a copy of KV."""

from dataclasses import dataclass

from volery.bench.workloads.traces import Row
from volery.common.options import Options, setting
from volery.protos.wire.frames import Place
from volery.workers.engine.scheduling.output import SchedulerOutput
from volery.workers.kv.tiers.copies import Copy


@dataclass(frozen=True, kw_only=True)
class StepCosts(Options):
    """The defaults are calculated, not measured: an 8B model in 16 bits, on a card that does about
    600 TFLOP/s and reads 3 TB/s."""

    step_ms: float = setting(6.0, "fixed time of a step, to read the weights")
    token_us: float = setting(27.0, "time for each token in a step")
    pair_ns: float = setting(1.0, "time for a prompt's token to attend to one before it")
    kv_ns: float = setting(44.0, "time to read one token's KV, for each sequence in a step")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._require(name, 0 <= value < 1e9, "from 0 to 1e9")
        self._require("token_us", self.token_us > 0, "above 0")

    def step(self, work: SchedulerOutput) -> float:
        """Its seconds."""
        pairs = sum((x.end - x.start - 1) * (x.start + x.end) / 2 for x in work.chunks)
        return self._seconds(1, work.num_tokens, pairs, sum(x.end for x in work.chunks))

    def uncached(self, row: Row, kv_tokens: int, max_running: int, step_tokens: int) -> float:
        """A request's part of a full worker's time, if none of it is cached."""
        prompt, decodes = row.input_length, row.output_length - 1
        length, chunks = prompt + decodes / 2, prompt / step_tokens
        steps = max(chunks, row.output_length * max(length / kv_tokens, 1 / max_running))
        read = decodes * length + (chunks / 2 + 1) * prompt
        return self._seconds(steps, prompt + decodes, prompt**2 / 2, read)

    def _seconds(self, steps: float, tokens: int, pairs: float, read: float) -> float:
        attention = pairs * self.pair_ns + read * self.kv_ns
        return steps * self.step_ms / 1e3 + tokens * self.token_us / 1e6 + attention / 1e9


@dataclass(frozen=True, kw_only=True)
class CopyCosts(Options):
    """The defaults are for the same model, on PCIe 4.0 x16, an NVMe drive and 100 Gb/s Ethernet, at
    about four fifths of their nominal rates. They are not measured either."""

    kv_bytes: float = setting(131_072.0, "of one token")
    pcie_gb_s: float = setting(25.0, "between the pool and host memory, each way")
    disk_gb_s: float = setting(5.0, "of each worker's disk")
    network_gb_s: float = setting(10.0, "of each worker's link, each way")
    copy_ms: float = setting(1.0, "fixed time of a copy")

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            self._require(name, 0 < value < 1e9, "above 0 and under 1e9")

    def seconds(self, copy: Copy, block_size: int) -> float:
        """A piece crosses the network or the disk, and then PCIe."""
        further = {Place.DISK: self.disk_gb_s, Place.PEER: self.network_gb_s}
        rates = [self.pcie_gb_s, *(further[x] for x in (copy.source, copy.target) if x in further)]
        size = copy.size * block_size * self.kv_bytes / 1e9
        return self.copy_ms / 1e3 + sum(size / rate for rate in rates)
