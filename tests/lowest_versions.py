"""Prints the lowest version that pyproject.toml allows of each dependency, as requirements."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
# Their lowest versions are builds for CUDA, which `make check-cuda` installs.
LEFT_TO_CONSTRAINTS = "torch", "triton"

if __name__ == "__main__":
    for requirement in PROJECT["dependencies"]:
        if re.match(r"[\w.-]+", requirement)[0] not in LEFT_TO_CONSTRAINTS:
            print(requirement.replace(">=", "==", 1))
