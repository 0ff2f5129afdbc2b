"""`volery bench`. Each suite has its own flags."""

import pkgutil
from importlib import import_module

from volery.bench import suites
from volery.cluster.settings import parse_settings
from volery.common.options import Commands


def register(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="measure speed and memory")
    bench.set_defaults(check_settings=parse_settings)
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    for suite in pkgutil.iter_modules(suites.__path__):
        import_module(f"{suites.__name__}.{suite.name}.flags").register(kinds)
