"""Builds, compiles and walks a new grammar, in a process that can be lost.

    worker ── socket ── keeper: holds the tokenizer, and forks a runner whenever there is none
                          └── runner: tries grammars under limits on stack, memory and CPU time

A grammar that goes past a limit ends the runner, and the keeper answers in its place. A fork takes
milliseconds, where a tokenizer takes up to a second. Both end when the worker's socket closes.
"""

import contextlib
import os
import re
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import psutil

from volery.protos.api.errors import first_line
from volery.workers.engine.grammar import native
from volery.workers.engine.grammar.lark import Constraints, LarkWriter
from volery.workers.engine.grammar.native import Program, Tokens
from volery.workers.engine.grammar.normalize import Unenforceable
from volery.workers.engine.grammar.prefill import Marker, Prefill

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_BYTES = 256 << 20
COMPILE_STACK_BYTES = 8 << 20
_WALK_STACK_BYTES = 512 << 10  # any thread may copy, follow or drop a matcher
_WALK_TOKENS = 8
_ALLOWED = 200  # a token's byte in compute_logit_bias
_WORN_BYTES = 32 << 20  # a runner that has grown by so much makes way for a new one
_WORN = 75  # its exit status then


class Passed(NamedTuple):
    program: Program
    size: int  # the bytes that it takes when compiled


class Refused(NamedTuple):
    problem: str
    field: str | None = None  # if the fault is not in the constraint itself


class OutOfTime(NamedTuple):
    pass


class Failed(NamedTuple):
    """The fault is ours."""

    problem: str


Verdict = Passed | Refused | OutOfTime | Failed

_TOO_DEEP = Refused(
    f"is too deep to compile within {COMPILE_STACK_BYTES >> 20} MiB of stack; "
    "shorten its chains of $ref or its lists of properties"
)
_TOO_LARGE = Refused(f"takes over {MAX_COMPILE_BYTES >> 20} MiB to compile")
_NO_START = Refused(
    "no answer that obeys the request's constraints starts with the last message's text; keys "
    "that the schema does not name must come after those that it does",
    "continue_final_message",
)
_BY_SIGNAL: dict[int, Verdict] = {
    signal.SIGPROF: OutOfTime(),
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,
    signal.SIGABRT: _TOO_LARGE,  # as Rust ends when it gets no memory
}


def keep() -> None:
    """The keeper's main. Its standard input is the socket."""
    worker = Connection(sys.stdin.fileno())
    for inherited in (signal.SIGPROF, signal.SIGCHLD):  # the worker may ignore them
        signal.signal(inherited, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        tokens = worker.recv()
        trial = _Trial(tokens, native.make_tokenizer(tokens))
        worker.send(None)
        while True:
            if not (runner := os.fork()):
                _run(worker, trial)
            status = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
            if -status in _BY_SIGNAL:
                worker.send(_BY_SIGNAL[-status])
            elif status != _WORN:
                return


def _run(worker: Connection, trial: "_Trial") -> NoReturn:
    status = 1
    try:
        process = psutil.Process()
        start = process.memory_info().vms
        with contextlib.suppress(ValueError):  # there is a lower limit, or macOS refuses any
            resource.setrlimit(resource.RLIMIT_AS, (start + MAX_COMPILE_BYTES,) * 2)
        while process.memory_info().vms < start + _WORN_BYTES:
            constraints, limit_s = worker.recv()
            signal.setitimer(signal.ITIMER_PROF, limit_s)  # it counts no waits for a core
            verdict = trial.judge(constraints)
            signal.setitimer(signal.ITIMER_PROF, 0)
            worker.send(verdict)
        status = _WORN
    finally:
        os._exit(status)


class _Trial:
    def __init__(self, tokens: Tokens, tokenizer: "LLTokenizer") -> None:
        self._tokens, self._tokenizer = tokens, tokenizer

    def judge(self, constraints: Constraints) -> Verdict:
        held: list[LLMatcher] = []  # so that the walk's thread is the one to drop it
        try:
            verdict = native.on_stack(COMPILE_STACK_BYTES, lambda: self._build(constraints, held))
            return native.on_stack(_WALK_STACK_BYTES, lambda: _walk(held.pop())) or verdict
        except _Refusal as refusal:
            return refusal.args[0]
        except Unenforceable as error:
            return Refused(f"cannot be enforced: {error}")
        except RecursionError:
            return _TOO_DEEP
        except MemoryError:
            return _TOO_LARGE
        except ValueError as error:  # text that is not Unicode, or an id that is not a URI
            return Refused(f"cannot be enforced: {first_line(error)[:300]}")
        except Exception as error:
            traceback.print_exc()
            return Failed(first_line(error))

    def _build(self, constraints: Constraints, held: "list[LLMatcher]") -> Passed:
        writer = LarkWriter(constraints, self._tokens.marker_ids)
        lark, prefill = writer.grammar(), self._spell(writer.prefill)
        lark.encode()  # raises for half of a surrogate pair
        before = _heap_bytes()
        held.append(matcher := native.compile_lark(self._tokenizer, lark))
        if matcher.is_error():
            raise _Refusal(_refusal(matcher))
        native.consume(matcher, prefill)
        if matcher.is_error():
            mismatch = any(x in matcher.get_error() for x in ("satisfy the grammar", "stopped"))
            raise _Refusal(_NO_START if mismatch else _refusal(matcher))
        first_mask = self._without_digits(matcher) if writer.prefill.ends_word else None
        return Passed(Program(lark, prefill, first_mask), max(_heap_bytes() - before, 0))

    def _spell(self, prefill: Prefill) -> list[int]:
        """A grammar follows bytes, so these need not be the prompt's own tokens."""
        ids = []
        for piece in prefill.pieces:
            if isinstance(piece, Marker) and piece in self._tokens.marker_ids:
                ids.append(self._tokens.marker_ids[piece])
            elif piece:
                ids += self._tokenizer.greedy_tokenize(piece)
        return ids

    def _without_digits(self, matcher: "LLMatcher") -> bytes:
        mask = bytearray(matcher.compute_bitmask())
        for token, piece in enumerate(self._tokens.pieces):
            if piece and piece[0] in b"0123456789.eE+-":
                mask[token >> 3] &= ~(1 << (token & 7))
        if not any(mask):
            raise _Refusal(_NO_START)
        return bytes(mask)


class _Refusal(Exception):
    """Its argument is the verdict."""


def _walk(matcher: "LLMatcher") -> Refused | None:
    """A short walk shows most grammars that have no answer, or would hold up the batch."""
    walker = matcher.deep_copy()
    for _ in range(_WALK_TOKENS):
        if (token := walker.compute_logit_bias().rfind(_ALLOWED)) < 0 or walker.is_stopped():
            break
        walker.consume_token(token)
    return _refusal(walker) if walker.is_error() else None


def _refusal(matcher: "LLMatcher") -> Refused:
    """Without the lines that quote the grammar, which the user has never seen."""
    lines = [x for x in matcher.get_error().splitlines() if not x.strip()[:1].isdigit()]
    problem = " ".join(re.sub(r"^at \d+\(\d+\): |<non-verbose/>", "", " ".join(lines)).split())
    if problem == "NoExtensionBias":
        problem = "no answer obeys it"
    elif len(problem) > 300:  # it quotes a pattern, and then says what is wrong with it
        problem = f"{problem[:150]} ... {problem[-150:]}"
    return Refused(f"cannot be enforced: {problem}")


def _heap_bytes() -> int:
    heap = psutil.heap_info()
    return heap.heap_used + heap.mmap_used
