"""The constants of the C++ product that depend on the CPU, as compiler flags."""

import platform
from pathlib import Path
from typing import NamedTuple

_LEAST_L2_BYTES = 512 << 10  # also taken where the system does not say
# Cores may differ, so it is always the first one's.
_L2_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")


class Cpu(NamedTuple):
    vendor: str
    features: str  # differs between CPUs whose native code may differ
    l2_bytes: int  # of one core


def this_cpu() -> Cpu:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return Cpu("", platform.platform(), 0)
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    features = platform.machine() + facts.get("flags", facts.get("Features", ""))
    l2_bytes = int(_L2_SIZE.read_text().rstrip("K\n")) << 10 if _L2_SIZE.exists() else 0
    return Cpu(facts.get("vendor_id", ""), features, l2_bytes)


def tuning_flags(cpu: Cpu) -> list[str]:
    """csrc/linear.h says what each constant does.

    Non-temporal prefetches suit AMD's cores. On Intel's Ice Lake they make one stream take 1.7
    times as long, so every other vendor gets the ordinary kind.
    """
    locality, ahead = (0, 4096) if cpu.vendor == "AuthenticAMD" else (3, 2048)
    block_bytes = max(cpu.l2_bytes, _LEAST_L2_BYTES) * 7 // 16
    constants = {"STREAM_LOCALITY": locality, "STREAM_AHEAD": ahead, "BLOCK_BYTES": block_bytes}
    return [f"-DVOLERY_{name}={value}" for name, value in constants.items()]
