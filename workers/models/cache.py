"""The models of one worker. A checkpoint is loaded once, whatever it is called."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from volery.common.hub import find_model
from volery.protos.api.errors import SetupError
from volery.workers.models.loader import Model, load_model
from volery.workers.options import EngineOptions


class ModelCache:
    """The served model stays. Another stays for as long as a pipeline holds it."""

    def __init__(
        self,
        served: str | None,
        options: EngineOptions,
        loaded: Mapping[str, Model] | None = None,
        pins: Mapping[str, str] | None = None,
    ) -> None:
        """`loaded` are models that need no files, and `pins` say which files a name stands for."""
        self.options = options
        self.pins = pins or {}
        self._served = served
        self._kept = dict(loaded or {})
        self._by_folder: WeakValueDictionary[Path, Model] = WeakValueDictionary()

    def get(self, name: str | None = None) -> Model:
        """None means the served model."""
        if not (name := name or self._served):
            raise SetupError("is missing, and there is no default model")
        if name in self._kept:
            return self._kept[name]
        folder, served = find_model(self.pins.get(name, name)), name == self._served
        if not (model := self._by_folder.get(folder)):
            options = self.options if served else replace(self.options, max_context=None)
            self._by_folder[folder] = model = load_model(str(folder), options)
        if served:
            self._kept[name] = model
        return model
