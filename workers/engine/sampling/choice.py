"""What happens to a choice's tokens once drawn: text, logprobs and the decision to stop."""

import time
from collections.abc import Iterable

from volery.common.text.formats import reply_markers, splitter_for
from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import Logprob, Output
from volery.protos.api.request import Request
from volery.protos.wire.block_hash import with_adapter
from volery.workers.engine.sampling.bans import BadWords, Bans
from volery.workers.engine.sampling.sampler import NO_TOKEN, Draw, SamplingState
from volery.workers.engine.sampling.text import TextStream
from volery.workers.kv.sequence import Sequence


class Choice:
    """One of a request's n choices. They share the prompt's KV through the prefix cache."""

    def __init__(
        self,
        request: Request,
        index: int,
        *,
        seed: int,
        max_length: int,
        eos_ids: frozenset[int],
        vocabulary: Vocabulary,
        bad_words: BadWords,
    ) -> None:
        prompt, params = request.prompt_ids, request.params
        scores_prompt = index == 0 and params.prompt_logprobs is not None
        scores_prompt &= not (request.resumed and request.resumed[0])
        max_tokens = params.max_tokens or max_length - len(prompt)
        self.request_id = request.id
        self.index = index
        self.ended = False
        self._tokens_left = max_tokens
        self.made = time.perf_counter()
        self.waited_s: float | None = None  # from then to its first step
        namespace = with_adapter(request.namespace, request.adapter)
        self.sequence = Sequence(prompt, max_tokens, namespace, scores_prompt)
        self.sequence.adapter = request.adapter.digest if request.adapter else ""
        self.sequence.precedence, self.sequence.peer = request.precedence, request.peer
        self.sequence.ordered, self.sequence.pinned_blocks = request.ordered, request.pinned_blocks
        self.sequence.owner = request.tenant or request.batch or request.id
        self.sequence.has_tenant = bool(request.tenant)
        self.sequence.reply_start = vocabulary.reply_start(prompt)
        self.sampling = SamplingState(params, prompt, seed, index)
        first = self.sequence.token_ids[0]
        self.prompt_logprobs = [Logprob(first, None, vocabulary.label(first))] * scores_prompt
        self._stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else eos_ids)}
        special, form = vocabulary.special_ids, request.form
        markers, ends = reply_markers(form) if form else ((), ())
        ends = () if params.ignore_eos else ends
        self._stop_ids |= {special[x] for x in (*params.stop, *ends) if x in special}
        self._pieces = vocabulary.pieces
        if params.min_tokens or params.bad_words:
            known = [x for x in self._stop_ids if 0 <= x < len(self._pieces)]
            self.sampling.bans = Bans(params.min_tokens, known, bad_words)
        # The caller's own, by their text or, for a special token's name, its id.
        self._stop_strings = {key: x for x in params.stop for key in (x, special.get(x, x))}
        stops = [*params.stop, *(x for x in ends if x not in special)]
        self._text = TextStream(b"".join(self._pieces[t] for t in prompt[-3:]), stops)
        self._shown = {special[x]: x.encode() for x in markers if x in special}
        if not params.skip_special_tokens:
            self._shown = vocabulary.special_names
        self._splitter = splitter_for(form) if form else None

    def resume(self, token_ids: Iterable[int]) -> None:
        """Take on tokens that another worker drew. All of a choice's state follows from them."""
        for token in token_ids:
            self.sequence.token_ids.append(token)
            if self.emit(Draw(token, None)).finish_reason:
                raise InvalidRequest("resumed", f"choice {self.index} has ended within its tokens")
        if (matcher := self.sampling.matcher) and matcher.is_error():
            raise InvalidRequest("resumed", f"choice {self.index} does not obey the grammar")

    def failure(self, draw: Draw) -> Output | None:
        """Why the draw cannot be used."""
        if (matcher := self.sampling.matcher) and matcher.is_error():
            problem = f"the grammar failed: {matcher.get_error().splitlines()[0]}"
            field = self.sampling.params.constraint or "tools"
            return Output(self.request_id, self.index, error=problem, error_field=field)
        if draw.token_id == NO_TOKEN and self.sampling.bans:
            field = "bad_words" if self.sampling.params.bad_words else "min_tokens"
            problem = "ruled out every token that could come next"
            return Output(self.request_id, self.index, error=problem, error_field=field)
        if draw.token_id == NO_TOKEN:
            return Output(
                self.request_id, self.index, error="the model's scores are NaN or infinite"
            )
        return None

    def emit(self, draw: Draw) -> Output:
        """The output for its next token."""
        token, sequence = draw.token_id, self.sequence
        may_stop = not self.sampling.bans or self.sampling.bans.may_stop
        self.sampling.record(token)
        stop_id = token in self._stop_ids
        self._tokens_left -= 1
        full = not self._tokens_left
        piece = b"" if stop_id else self._pieces[token] or self._shown.get(token, b"")
        text, reasoning = self._text.push(piece, stop_id or full, may_stop), ""
        self.ended = stop_id or full or bool(self._text.stopped_at)
        if self._splitter:
            reasoning, text = self._splitter.push(text, self.ended)
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        return Output(
            self.request_id,
            self.index,
            text,
            [token],
            "stop" if stop_id or self._text.stopped_at else "length" if full else None,
            sequence.num_cached_tokens or 0,
            [draw.logprob] if draw.logprob else [],
            prompt_logprobs,
            reasoning=reasoning,
            waited_s=self.waited_s or 0,
            stop_string=self._stop_strings.get(token if stop_id else self._text.stopped_at, ""),
        )
