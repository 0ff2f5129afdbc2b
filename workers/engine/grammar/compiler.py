"""Takes a request to its matcher: from the cache, or through a trial."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgpack

from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import GenerationFailed, InvalidRequest
from volery.protos.api.request import ReplyForm, Request
from volery.protos.api.schemas import ANY_OBJECT, MAX_SCHEMA_CHARACTERS
from volery.workers.engine.grammar import native
from volery.workers.engine.grammar.lark import Constraints
from volery.workers.engine.grammar.matcher import Grammar, Matcher, Pool
from volery.workers.engine.grammar.sandbox import Sandbox
from volery.workers.engine.grammar.trial import (
    COMPILE_STACK_BYTES,
    Failed,
    OutOfTime,
    Passed,
    Refused,
)

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Seconds of CPU time. A grammar that outlasts the first is tried again in the second, so slow ones
# wait for each other, and the usual ones, which take milliseconds, pass them.
TRIAL_LIMITS_S = (0.2, 5.0)
MAX_PREFILL_CHARACTERS = MAX_SCHEMA_CHARACTERS
_REMEMBERED_REFUSALS = 1024


def is_constrained(request: Request) -> bool:
    return bool(request.params.constraint or (request.form and request.form.tools))


class Source(NamedTuple):
    """What a request wants compiled."""

    key: bytes  # tenants share no grammar, since one's answer can spoil it for all who use it
    tenant: str
    field: str  # that a refusal names
    constraints: Constraints


class Grammars:
    """An engine's grammars. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, eos_ids: Collection[int]) -> None:
        self._tokens = native.Tokens(vocabulary.pieces, sorted(eos_ids), vocabulary.marker_ids)
        self._usable = bool(any(vocabulary.pieces) and eos_ids)
        self.sandboxes = [Sandbox(self._tokens, limit_s) for limit_s in TRIAL_LIMITS_S]
        self._pool = Pool()
        self._refusals: OrderedDict[bytes, Refused] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def tokenizer(self) -> "LLTokenizer | None":
        """Making it holds the GIL for up to a second, so a worker does so before it serves."""
        return native.make_tokenizer(self._tokens) if self._usable else None

    def matcher(self, request: Request) -> Matcher:
        """Where the request's output starts; copy it before use. Raises InvalidRequest."""
        source = self.source(request)
        attempts = (self.attempt(source, sandbox) for sandbox in self.sandboxes)
        return self.cached(source) or next(filter(None, attempts))

    def source(self, request: Request) -> Source:
        """It is quick, as is `cached`. Both raise InvalidRequest."""
        params, form = request.params, request.form or ReplyForm()
        field = " or ".join(filter(None, ["tools" * bool(form.tools), params.constraint]))
        if not self._usable:
            raise InvalidRequest(field, "needs a model with a tokenizer and an end-of-text token")
        for name in ("ignore_eos", "min_tokens"):  # a grammar may leave nothing but the end
            if getattr(params, name):
                raise InvalidRequest(name, f"cannot be combined with {field}")
        if len(form.prefill) > MAX_PREFILL_CHARACTERS:
            limit = f"{MAX_PREFILL_CHARACTERS:,} characters"
            raise InvalidRequest("continue_final_message", f"with {field}, the limit is {limit}")
        schema = ANY_OBJECT if params.json_object else params.json_schema
        assert schema is None or isinstance(schema, str)
        constraints = Constraints(schema, params.regex, list(params.choice), form)
        tenant = request.tenant
        packed = msgpack.packb(
            [tenant, request.namespace, constraints], unicode_errors="surrogatepass"
        )
        return Source(hashlib.sha256(packed).digest(), tenant, field, constraints)

    def cached(self, source: Source) -> Matcher | None:
        if refused := self._refusals.get(source.key):
            raise InvalidRequest(refused.field or source.field, refused.problem)
        grammar = self._pool.find(source.key)
        return Matcher(grammar) if grammar else None

    def attempt(self, source: Source, sandbox: Sandbox) -> Matcher | None:
        """None if it needs the next sandbox's time. Raises InvalidRequest."""
        verdict = sandbox.judge(source.constraints)
        if isinstance(verdict, Passed):
            self._pool.add(source.key, grammar := self._compile(verdict))
            return Matcher(grammar)
        if isinstance(verdict, Failed):
            raise GenerationFailed(f"the grammar's trial failed: {verdict.problem}")
        if isinstance(verdict, OutOfTime):
            if sandbox is not self.sandboxes[-1]:
                return None
            verdict = Refused(f"takes over {sandbox.limit_s:g} s to compile")
        with self._lock:
            self._refusals[source.key] = verdict
            if len(self._refusals) > _REMEMBERED_REFUSALS:
                self._refusals.popitem(last=False)
        raise InvalidRequest(verdict.field or source.field, verdict.problem)

    def _compile(self, passed: Passed) -> Grammar:
        def compile_it() -> Grammar:
            assert self.tokenizer
            start = native.compile_lark(self.tokenizer, passed.program.lark)
            native.consume(start, passed.program.prefill)
            return Grammar(start, passed.size, passed.program.first_mask, self._pool)

        return native.on_stack(4 * COMPILE_STACK_BYTES, compile_it)
