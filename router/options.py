"""The router's settings. The cluster's settings, flags and YAML keys extend these."""

from dataclasses import dataclass

from volery.protos.options import Options, setting
from volery.router.placement import PlacementName


@dataclass(frozen=True, kw_only=True)
class RouterOptions(Options):
    placement: PlacementName = setting("prefix", "how a request's worker is chosen")
    round_size: int = setting(128, "most requests that a worker is handed at once")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(round_size=1)
