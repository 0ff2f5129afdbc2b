"""The models of one worker. A checkpoint is loaded once, whatever it is called."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from volery.common.hub import find_model
from volery.protos.api.errors import SetupError
from volery.workers.models.loader import Model, load_model
from volery.workers.options import EngineOptions


class ModelCache:
    def __init__(
        self,
        served: str | None,
        options: EngineOptions,
        loaded: Mapping[str, Model] | None = None,
        pins: Mapping[str, str] | None = None,
    ) -> None:
        """`loaded` are models that need no files, and `pins` say which files a name stands for."""
        self.options = options
        self._served = served
        self._pins = pins or {}
        self._models: dict[str | Path, Model] = dict(loaded.items() if loaded else ())

    def get(self, name: str | None = None) -> Model:
        """None means the served model."""
        if not (name := name or self._served):
            raise SetupError("is missing, and there is no default model")
        if name not in self._models:
            folder = find_model(self._pins.get(name, name))
            if folder not in self._models:
                options = (
                    self.options
                    if name == self._served
                    else replace(self.options, max_context=None)
                )
                self._models[folder] = load_model(str(folder), options)
            self._models[name] = self._models[folder]
        return self._models[name]
