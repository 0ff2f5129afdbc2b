"""The flags of `volery bench gpu`."""

from volery.bench.suites.gpu.suite import add_flags, run
from volery.common.options import Commands


def register(kinds: Commands) -> None:
    parser = kinds.add_parser("gpu", help="check and time every GPU path, in under 8 minutes")
    add_flags(parser)
    parser.set_defaults(run=run)
