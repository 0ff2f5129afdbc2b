"""The subcommands. Each module has `register`, and imports torch and Ray only when it runs."""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
