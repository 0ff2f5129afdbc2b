"""Takes volery-client's modules from the repository's folders, where the server's are too."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# An import-linter contract in the repository's pyproject.toml keeps these light.
SOURCES = (
    "client",
    "common/__init__.py",
    "common/userfiles.py",
    "protos/*.*",
    "protos/api",
    "protos/pipeline",
)


class Sources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        if (here / "PKG-INFO").exists():  # an sdist, which has them in src/ already
            return
        repository = here.parents[1]
        for pattern in SOURCES:
            for path in repository.glob(pattern):
                place = Path("src/volery_client/volery", path.relative_to(repository))
                build_data["force_include"][str(path)] = str(place)
