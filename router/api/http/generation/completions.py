"""/v1/completions."""

import codecs

import orjson

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import Logprob, Output
from volery.protos.wire.logprobs import unpack_logprobs
from volery.router.api.http.batches import as_batch
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import CompletionBody
from volery.router.api.http.generation.choices import ChoiceWriter
from volery.router.api.http.generation.params import sampling_params
from volery.router.core import Generation, Router


class CompletionWriter(ChoiceWriter):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, router: Router, body: CompletionBody) -> None:
        self._echo = body.echo
        self._echo_only = body.echo and body.max_tokens == 0  # one token is drawn, and dropped
        params = sampling_params(
            body,
            router.models.find(body.model).sampling_defaults,
            max_tokens=1 if self._echo_only else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        if body.best_of not in (None, 1, params.n):
            raise InvalidRequest("best_of", "is supported only when it equals n")
        super().__init__(router, body, as_batch("prompt", body.prompt), params)
        self._offsets: dict[tuple[int, int], _Offsets] = {}  # for each choice that has begun

    def work_bytes(self, generation: Generation, output: Output) -> int:
        echoed = 8 * len(generation.prompt_ids) + len(generation.outputs.packed_prompt_logprobs)
        return super().work_bytes(generation, output) + self._echo * echoed

    def choice(self, number: int, generation: Generation, output: Output) -> Json:
        if self._echo_only:
            output.text, output.token_ids, output.packed_logprobs = "", [], b""
            output.finish_reason = "length"
        text, packed = output.text, output.packed_logprobs
        if (key := (number, output.index)) not in self._offsets:
            self._offsets[key] = _Offsets()
            if self._echo:
                prompt = self._prompts[number]
                if not isinstance(prompt, str) or self._fitting.prompt_tokens:
                    prompt = self._model.encoder.decode(generation.prompt_ids)
                text, packed = prompt + text, generation.outputs.packed_prompt_logprobs + packed
                first = next(unpack_logprobs(packed), None)
                if first and not prompt.startswith(first.text):
                    self._offsets[key].skips_first = isinstance(self._prompts[number], str)
        wanted = self._params.logprobs is not None
        logprobs = self._logprobs(packed, self._offsets[key]) if wanted else None
        if output.finish_reason:
            del self._offsets[key]
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _logprobs(self, packed: bytes, offsets: "_Offsets") -> Json:
        tokens, logprobs, tops, starts = [], [], [], []
        for entry in unpack_logprobs(packed):
            spelling = self._model.encoder.spelling(entry.token_id)
            top = None if entry.logprob is None else self._top([*entry.top, entry])
            tokens.append(_name(spelling))
            logprobs.append(entry.logprob)
            tops.append(orjson.Fragment(orjson.dumps(top)))
            starts.append(offsets.of(spelling))
        columns = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return dict(zip(columns, (tokens, logprobs, tops, starts), strict=True))

    def _top(self, best_first: list[Logprob]) -> Json:
        top: Json = {}
        for entry in best_first:
            top.setdefault(_name(self._model.encoder.spelling(entry.token_id)), entry.logprob)
        return top


class _Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self.skips_first = False  # it is a BOS that the prompt's text does not have
        self._at, self._utf8 = 0, codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, spelling: bytes) -> int:
        start = self._at
        self._at += 0 if self.skips_first else len(self._utf8.decode(spelling))
        self.skips_first = False
        return start


def _name(spelling: bytes) -> str:
    """As OpenAI writes a part of a character, so that two such tokens are not one key."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
