"""The adapters that a worker has in the host's memory: any that is held, and the latest used."""

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

import torch

from volery.protos.api.errors import SetupError
from volery.protos.api.request import Adapter
from volery.workers.models.adapters.files import AdapterWeights, read_adapter
from volery.workers.models.config import ModelConfig

KEPT_BYTES = 2 << 30  # beyond the last one used


class AdapterCache:
    """Any thread may use it. Its methods raise SetupError."""

    def __init__(
        self, config: ModelConfig, max_rank: int, dtype: torch.dtype, refusal: str = ""
    ) -> None:
        """With a `refusal`, it reads none."""
        self._config, self._max_rank, self._dtype, self._refusal = config, max_rank, dtype, refusal
        self._alive: WeakValueDictionary[str, AdapterWeights] = WeakValueDictionary()
        self._kept: OrderedDict[AdapterWeights, None] = OrderedDict()  # the last used is last
        self._bytes, self._lock = 0, threading.Lock()

    def find(self, digest: str) -> AdapterWeights | None:
        """It reads nothing."""
        with self._lock:
            return (weights := self._alive.get(digest)) and self._keep(weights)

    def read(self, source: str) -> tuple[Adapter, AdapterWeights]:
        """Whatever is there now."""
        if self._refusal:
            raise SetupError(self._refusal)
        adapter, weights = read_adapter(source, self._config, self._max_rank, self._dtype)
        with self._lock:
            return adapter, self._keep(self._alive.setdefault(adapter.digest, weights))

    def get(self, adapter: Adapter) -> AdapterWeights:
        weights = self.find(adapter.digest) or self.read(adapter.source)[1]
        if weights.digest != adapter.digest:
            raise SetupError(f"the files in {adapter.source} have changed; load the adapter again")
        return weights

    def _keep(self, weights: AdapterWeights) -> AdapterWeights:
        self._bytes += weights.nbytes * (weights not in self._kept)
        self._kept[weights] = None
        self._kept.move_to_end(weights)
        while self._bytes - weights.nbytes > KEPT_BYTES:
            self._bytes -= self._kept.popitem(last=False)[0].nbytes
        return weights
