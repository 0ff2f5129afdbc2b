"""The router's settings. The cluster's settings, flags and YAML keys extend these."""

from dataclasses import dataclass
from typing import Literal

from volery.protos.options import Options, setting
from volery.router.placement import PlacementName


@dataclass(frozen=True, kw_only=True)
class RouterOptions(Options):
    placement: PlacementName = setting("prefix", "how a request's worker is chosen")
    round_size: int = setting(128, "most requests that a worker is handed at once")
    admission: Literal["auction", "prefix", "fcfs"] = setting(
        "auction", "a round's order: by prefix and bid, by prefix alone, or by arrival"
    )
    lift_resident: bool = setting(True, "let bids split a group whose prefix is already cached")
    pin_fraction: float = setting(0.5, "most of a worker's pool that a round may pin for that")
    max_queue: int = setting(4096, "most requests in the router's queue for each worker")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(round_size=1, max_queue=1)
        self._fraction("pin_fraction")
