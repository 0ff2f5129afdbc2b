"""Every model family, by its `model_type`."""

import pkgutil
from importlib import import_module

from volery.workers.models import families
from volery.workers.models.family import Family


def _find_families() -> dict[str, Family]:
    found = {}
    for file in pkgutil.iter_modules(families.__path__):
        module = import_module(f"{families.__name__}.{file.name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Family) and value is not Family:
                found[value.model_type] = value()
    return found


FAMILIES = _find_families()
