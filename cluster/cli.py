"""The `volery` command."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from volery.client import VoleryError
from volery.cluster.commands import (
    batch,
    bench,
    demo,
    pipelines,
    prices,
    query,
    serve,
    simulate,
    status,
    tenants,
)
from volery.cluster.flags import Parser, without_keys
from volery.cluster.home import name_unknown_user
from volery.protos.api.errors import SetupError


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="volery", description="An LLM serving cluster on Ray.")
    parser.add_argument("--version", action="version", version=version("volery"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, query, batch, status, pipelines, tenants, prices, bench, simulate, demo):
        module.register(commands)
    args = parser.parse_args(argv)
    name_unknown_user()

    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack the model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    logging.getLogger("volery").addHandler(handler)
    logging.getLogger("volery").setLevel(logging.INFO)
    try:
        if argv is None and "api_key" in getattr(args, "vllm", ()):
            # `ps` and Ray's dashboard show a process's command line.
            os.execv(sys.executable, [sys.executable, *without_keys(sys.orig_argv[1:])])
        return args.run(args) or 0
    except (SetupError, VoleryError) as error:
        print(f"volery: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as with `| head`; keep the exit's flush from failing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        logging.getLogger("volery").removeHandler(handler)
