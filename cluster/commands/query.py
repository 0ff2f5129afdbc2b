"""`volery generate` and `chat`: the client on the command line."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from volery.client import Client, Completion, Logprob, Tls
from volery.client.errors import reaching
from volery.cluster.home import find_admin_key
from volery.common.options import Commands
from volery.protos.api.address import DEFAULT_ADDRESS
from volery.protos.api.errors import SetupError
from volery.protos.api.sampling import PARAMETERS, Parameter


def _bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    return int(token), float(amount)


CALL_FLAGS: dict[str, dict[str, Any]] = {
    "bid": {"type": float, "metavar": "CREDITS", "help": "for an earlier place in its round"},
    "value": {"type": float, "metavar": "CREDITS", "help": "a bid, paced against the budget"},
    "timeout": {"type": float, "metavar": "SECONDS"},
}


def _flag(parameter: Parameter) -> dict[str, Any]:
    if parameter.kind is bool:
        return {"action": argparse.BooleanOptionalAction, "help": parameter.help}
    if parameter.entry_kind:
        kind = _bias if parameter.kind is Mapping else parameter.entry_kind
        return {"type": kind, "action": "append", "help": f"{parameter.help}; may be repeated"}
    return {"type": parameter.kind, "help": parameter.help}


_SAMPLING_FLAGS = {
    **{name: _flag(parameter) for name, parameter in PARAMETERS.items()},
    "model": {"metavar": "NAME", "help": "a model or an adapter (default: the cluster's first)"},
    "cache_salt": {"metavar": "TEXT", "help": "share cached prefixes only with the same salt"},
    **CALL_FLAGS,
}
for _name in ("logprobs", "prompt_logprobs"):
    _SAMPLING_FLAGS[_name]["help"] += "; shown with --json"


def register(commands: Commands) -> None:
    generate = client_command(commands, "generate", "continue a text", _generate)
    generate.add_argument("prompt", nargs="?", help="default: standard input")
    chat = client_command(commands, "chat", "answer a message, or hold a conversation", _chat)
    chat.add_argument("message", nargs="?", help="default: one turn for each line of input")
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    for parser in (generate, chat):
        for name, details in _SAMPLING_FLAGS.items():
            parser.add_argument(f"--{name.replace('_', '-')}", **details)


def client_command(
    commands: Commands,
    name: str,
    help: str,
    action: Callable[[Client, argparse.Namespace], None],
    admin: bool = False,
) -> argparse.ArgumentParser:
    def run(args: argparse.Namespace) -> None:
        own = os.environ.get("VOLERY_API_KEY")
        key = args.api_key or ((find_admin_key() or own) if admin else own)
        with (
            Client(args.address, key, tls=tls_of(args), retry_s=0) as client,
            reaching(args.address),
        ):
            action(client, args)

    parser = commands.add_parser(name, help=help)
    add_connection_flags(parser)
    parser.add_argument(
        "--api-key", help=f"default: {'the admin key' if admin else 'VOLERY_API_KEY'}"
    )
    parser.add_argument("--json", action="store_true", help="print the whole reply as JSON")
    parser.set_defaults(run=run)
    return parser


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--address", default=DEFAULT_ADDRESS, metavar="HOST:PORT")
    parser.add_argument("--tls", action="store_true", help="implied by the three below")
    parser.add_argument("--tls-ca", metavar="FILE", help="default: the system's authorities")
    for name in ("--tls-cert", "--tls-key"):
        parser.add_argument(name, metavar="FILE", help="the client's own, for mutual TLS")


def tls_of(args: argparse.Namespace) -> Tls | None:
    tls = Tls(ca=args.tls_ca, cert=args.tls_cert, key=args.tls_key)
    try:
        tls.credentials()
    except (OSError, ValueError) as error:
        raise SetupError(f"TLS: {error}") from error
    return tls if args.tls or tls != Tls() else None


def print_stream(pieces: Iterable[Completion]) -> str:
    """Print text as it comes, and return all of it. Reasoning goes to standard error."""
    parts = []
    for piece in pieces:
        parts.append(piece.text)
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        print(piece.text, end="", flush=True)
    print(flush=True)
    return "".join(parts)


def _generate(client: Client, args: argparse.Namespace) -> None:
    prompt = sys.stdin.read().removeprefix("\ufeff") if args.prompt in (None, "-") else args.prompt
    _answer(client.generate, client.stream, prompt, args)


def _chat(client: Client, args: argparse.Namespace) -> None:
    messages = [{"role": "system", "content": args.system}] if args.system else []
    for turn in _turns() if args.message is None else [args.message]:
        messages.append({"role": "user", "content": turn})
        answer = _answer(client.chat, client.stream_chat, messages, args)
        messages.append({"role": "assistant", "content": answer})


def _turns() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _answer(
    whole: Callable[..., Completion],
    streamed: Callable[..., Iterable[Completion]],
    prompt: object,
    args: argparse.Namespace,
) -> str:
    """Print the reply, and return its first choice's text."""
    options = {name: getattr(args, name) for name in _SAMPLING_FLAGS}
    options["logit_bias"] = dict(args.logit_bias or ())
    if not args.json and args.n in (None, 1):
        return print_stream(streamed(prompt, **options))
    reply = whole(prompt, **options)
    if args.json:
        print(json.dumps(as_plain(reply)))
    else:
        print("\n".join(f"[{choice.index}] {choice.text}" for choice in reply.choices))
    return reply.text


def as_plain(value: Any) -> Any:
    """Results as JSON's types, with every field under its name."""
    if isinstance(value, Logprob) or dataclasses.is_dataclass(value):
        named = value._asdict() if isinstance(value, Logprob) else vars(value)
        return {name: as_plain(inner) for name, inner in named.items()}
    return [as_plain(inner) for inner in value] if isinstance(value, list | tuple) else value
