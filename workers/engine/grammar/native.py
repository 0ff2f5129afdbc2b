"""The calls of llguidance that a trial and the worker both make, so that they make them alike."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:  # an engine that gets no grammar runs without it
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_PREFILL_CHUNK = 256  # tokens; llguidance holds the GIL while it takes them
_stack_size_lock = threading.Lock()  # Python has one setting for all new threads


class Tokens(NamedTuple):
    """What a grammar needs to know of a vocabulary."""

    pieces: list[bytes]
    eos_ids: list[int]
    marker_ids: dict[str, int]


class Program(NamedTuple):
    """A grammar, and where in it an answer starts."""

    lark: str
    prefill: Sequence[int] = ()
    first_mask: bytes | None = None  # if the prefill rules out more than its tokens do


class _Vocabulary:
    """As llguidance takes it. Its own reader of tokenizer files knows fewer kinds of them."""

    def __init__(self, tokens: Tokens) -> None:
        self.eos_token_id, self.bos_token_id = tokens.eos_ids[0], None
        # llguidance marks a special token with the byte 0xFF, so no text may start with that.
        texts = [x if x[:1] != b"\xff" else b"" for x in tokens.pieces]
        self.tokens = [text or b"<|%d|>" % i for i, text in enumerate(texts)]
        self.special_token_ids = [i for i, text in enumerate(texts) if not text]

    def __call__(self, text: bytes) -> list[int]:
        """It would spell the text that a grammar forces, and ours force none."""
        return []


def make_tokenizer(tokens: Tokens) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens)), eos_token=tokens.eos_ids)


def compile_lark(tokenizer: "LLTokenizer", lark: str) -> "LLMatcher":
    """llguidance lets go of the GIL meanwhile."""
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))


def consume(matcher: "LLMatcher", token_ids: Sequence[int]) -> None:
    for at in range(0, len(token_ids), _PREFILL_CHUNK):
        matcher.compute_bitmask()  # which renews its allowance of work
        matcher.consume_tokens(list(token_ids[at : at + _PREFILL_CHUNK]))


def on_stack(size: int, function: Callable[[], T]) -> T:
    """Calls it with so many bytes of stack, whatever the caller's thread has."""
    result: Future[T] = Future()

    def call() -> None:
        try:
            result.set_result(function())
        except BaseException as error:  # a panic in Rust is no Exception
            result.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(size)
        try:
            (thread := threading.Thread(target=call, name="grammar", daemon=True)).start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return result.result()
