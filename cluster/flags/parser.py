"""Sets vLLM's flags aside before argparse reads the rest.

argparse cannot read them: they have dotted keys and underscores, and their names would make
abbreviations of Volery's own ambiguous.
"""

import argparse
import re
import sys
from collections import deque
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NoReturn

from volery.cluster.flags import vllm
from volery.cluster.flags.keys import digest_of
from volery.common.userfiles import blaming

STAND_IN = "--VLLM"  # argparse sees it in place of each, so that a list of values still ends there

# The first release's flags. No later one may take an abbreviation from them.
_OLDER = """
    --admission --allow-no-keys --batching --block-size --config --cpus-per-worker --cuda-graphs
    --dashboard --dashboard-port --device --drain-s --dtype --embedder --gpus-per-worker
    --grpc-port --heartbeat-limit-s --help --host --http-port --kv-dtype --kv-tokens --ledger
    --lift-resident --log-requests --max-context --max-moves --max-queue --max-queue-tokens
    --max-running --max-step-tokens --max-wait-s --max-workers --memory-fraction --metrics-port
    --name --no-allow-no-keys --no-cuda-graphs --no-dashboard --no-lift-resident
    --no-log-requests --no-overlap --no-pipelines-only --no-require-keys --no-shared-attention
    --overlap --pin-fraction --pipeline --pipelines-only --placement --ray-address
    --require-keys --reranker --round-size --router-label --scale-down-s --scale-up-s
    --served-model-name --shared-attention --stall-limit-s --surge-percent --target-kv-use
    --target-requests --task --tenant-share --tensor-parallel --tls-cert --tls-client-ca
    --tls-key --worker-wait-s --workers
"""


class Parser(argparse.ArgumentParser):
    """For a command with `add_flags`, the result's `vllm` has those flags by name."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("vllm") is None:
            return super().parse_known_args(args, namespace)
        own, theirs = self._split(deque(sys.argv[1:] if args is None else args))
        namespace, rest = super().parse_known_args(own, namespace)
        namespace.vllm = theirs
        return namespace, rest

    def _split(self, words: deque[str]) -> tuple[list[str], dict[str, Any]]:
        own: list[str] = []
        theirs: dict[str, Any] = {}
        unknown: list[str] = []
        while words and words[0] != "--":
            if not _is_flag(word := words.popleft()) or word[:2] in self._option_string_actions:
                own.append(word)
                continue
            flag, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            flag = flag.replace("_", "-")
            if flag not in self._option_string_actions and (known := vllm.find(flag)):
                self._read(flag, known, [value] * bool(equals), words, theirs)
                own.append(STAND_IN)
            elif full := self._own(flag):
                own.append(full + equals + value)
            else:
                unknown.append(flag)
        if unknown:
            self._refuse(unknown)
        return [*own, *words], theirs

    def _refuse(self, unknown: list[str]) -> NoReturn:
        """Many of vLLM's flags look alike, so only a very near one is suggested."""
        near = get_close_matches(unknown[0], [*self._option_string_actions, *vllm.FLAGS], 1, 0.88)
        hint = f"; did you mean {near[0]}?" if near else f". For vLLM's flags, see {vllm.PAGE}"
        self.exit(2, f"{self.prog}: Volery has no {', '.join(unknown)}{hint}\n")

    def _own(self, flag: str) -> str | None:
        """argparse has the last word on one that is ambiguous."""
        fitting = [x for x in self._option_string_actions if x.startswith(flag)]
        older = [x for x in fitting if x in _OLDER.split()]
        if len(older) == 1 and flag not in fitting:
            return older[0]
        return flag if fitting else None

    def _read(
        self,
        flag: str,
        known: vllm.Spelling,
        values: list[str],
        words: deque[str],
        found: dict[str, Any],
    ) -> None:
        """As in vLLM, the last of a repeated flag counts. Lists and dotted keys add up."""
        if known.takes == "nothing":
            found[known.name] = not known.negated
            if values:
                self.error(f"{flag} takes no value")
            return
        is_open = not values
        while is_open and words and not _is_flag(words[0]):
            values.append(words.popleft())
            is_open = known.takes == "several"
        if not values:
            self.error(f"{flag} needs a value")
        if known.takes == "several":
            found[known.name] = found.get(known.name, []) + values
        elif known.key:  # in vLLM too, these replace the same flag's JSON
            keys = before if isinstance(before := found.get(known.name), dict) else {}
            found[known.name] = keys | {known.key: values[0]}
        elif not isinstance(found.get(known.name), dict):
            found[known.name] = values[0]


def without_keys(words: Sequence[str]) -> list[str]:
    """A command line of the same meaning, with digests for the keys of `--api-key`."""
    found, is_key = [], False
    with blaming("--api-key: "):
        for word in words:
            flag, equals, value = word.partition("=")
            if flag in ("--api-key", "--api_key"):
                found.append("--api-key-digests" + (equals and f"={digest_of(value)}"))
                is_key = not equals
            else:
                is_key = is_key and not _is_flag(word)
                found.append(digest_of(word) if is_key else word)
    return found


def _is_flag(word: str) -> bool:
    """`-1` is a value."""
    return bool(re.match(r"--?[A-Za-z][\w.+-]*(=|$)|--$", word))
