"""A small model that guesses a large one's tokens.

It has a KV pool of its own, in which each choice has a *shadow*: a sequence with the same tokens,
computed only when guesses are wanted. It draws with the choice's own noise, so the two models agree
at any temperature about as often as their distributions overlap.
"""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest

import torch
from torch import Tensor

from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import SetupError
from volery.workers.devices import DeviceEvent, device_memory
from volery.workers.engine.execution.memory import step_bytes
from volery.workers.engine.execution.runner import ModelRunner
from volery.workers.engine.sampling.choice import Choice
from volery.workers.engine.sampling.sampler import NO_TOKEN, Sampler
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.engine.speculation.chances import Evidence, Guess
from volery.workers.kv.layout import KVLayout
from volery.workers.kv.sequence import Sequence
from volery.workers.models.loader import check_generates, choose_device, load_model
from volery.workers.options import EngineOptions

_MOST_SHADOWS = 64
_MEMORY_SHARE = 0.1  # of what is free
_CONFIDENCE_LEVELS = 8


@dataclass(slots=True)
class _Shadow:
    sequence: Sequence
    guesses: list[int] = field(default_factory=list)  # since it last caught up
    end: int = 0  # of the room that it has for them


def check_same_tokens(target: Vocabulary, draft: Vocabulary) -> None:
    """Either may have more spare rows."""
    for token_id, (ours, theirs) in enumerate(
        zip_longest(target.pieces, draft.pieces, fillvalue=b"")
    ):
        if ours != theirs:
            raise SetupError(
                f"a draft model needs the served model's tokenizer, but its token {token_id} is "
                f"{theirs!r} and not {ours!r}"
            )


class DraftModel:
    def __init__(self, name: str, target: Vocabulary, options: EngineOptions, share: float) -> None:
        """Raises SetupError."""
        # Its errors change no answer, and a CPU reads 8-bit weights in about half the time.
        rounding = options.quantization or (
            "int8" if choose_device(options).type == "cpu" else None
        )
        options = replace(
            options, max_context=None, max_loras=0, quantization=rounding, shared_attention=False
        )
        model = load_model(name, options)
        check_generates(model.config)
        check_same_tokens(target, model.vocabulary)
        self._decoder = decoder = model.decoder
        layout = KVLayout.of_engine(decoder, options)
        room = device_memory(layout.device).free_bytes * share * _MEMORY_SHARE
        tokens = min(
            int(room / layout.bytes_per_token), options.kv_tokens or 8 * decoder.max_context
        )
        running = min(options.max_running, _MOST_SHADOWS)
        self.runner = ModelRunner(
            decoder, replace(options, kv_tokens=max(tokens, layout.block_size), max_running=running)
        )
        self.spare_bytes = step_bytes(decoder, running, self.runner.max_step_tokens)
        self.spare_bytes += self.runner.cache.nbytes * (not decoder.on_gpu)  # untouched so far
        self._blocks = self.runner.cache.blocks
        self._sampler = Sampler(decoder.kernels, model.vocabulary, running)
        self._vocab_size = min(len(target.pieces), model.config.vocab_size)
        self._shadows: dict[Choice, _Shadow] = {}
        self._unfit: set[Choice] = set()
        self.round_s = self.token_s = 0.0  # measured: for a round of guesses, and to catch up

    def lag(self, choice: Choice) -> int:
        """The tokens to compute before its first guess."""
        shadow = self._shadows.get(choice)
        return len(choice.sequence.token_ids) - (len(shadow.sequence.token_ids) if shadow else 0)

    def rounds(self, choices: Collection[Choice], most: int) -> Iterator[dict[Choice, Guess]]:
        """Each gives the next guesses. Only choices that the caller leaves in it get another."""
        start, lag = time.perf_counter(), sum(map(self.lag, choices))
        ready = self._catch_up([x for x in choices if self._follow(x)])
        for choice in ready:
            sequence = (shadow := self._shadows[choice]).sequence
            end = min(sequence.num_computed + most - 1, sequence.max_length)
            shadow.end = self._blocks.reserve_draft(sequence, sequence.num_computed, end)
        hidden, going_on = list(ready.values()), list(ready)
        while going_on:
            guesses = self._draw(going_on, torch.cat(hidden))
            self._note_time(time.perf_counter() - start, lag, len(going_on))
            yield guesses
            start, lag, chunks = time.perf_counter(), 0, {}
            for choice, guess in guesses.items():
                shadow = self._shadows[choice]
                if (at := shadow.sequence.num_computed) < shadow.end:
                    shadow.guesses.append(guess.token_id)
                    shadow.sequence.num_computed += 1
                    chunks[choice] = Chunk(shadow.sequence, at, at + 1, draft=(guess.token_id,))
            going_on, hidden = list(chunks), [self._run([*chunks.values()])] if chunks else []

    def forget(self, choice: Choice) -> None:
        self._unfit.discard(choice)
        if shadow := self._shadows.pop(choice, None):
            self._settle(shadow, [])
            self._blocks.release(shadow.sequence)

    def _follow(self, choice: Choice) -> bool:
        """Give its shadow all of its tokens. False if it can have none."""
        target, blocks = choice.sequence, self._blocks
        if choice in self._unfit:
            return False
        if not (shadow := self._shadows.get(choice)):
            if len(self._shadows) == min(self.runner.max_running, self.runner.max_step_tokens):
                return False
            shadow = _Shadow(Sequence(target.token_ids, 0, target.namespace))
            shadow.sequence.max_length = min(self._decoder.max_context, blocks.max_length)
            blocks.expect(shadow.sequence)
        sequence, is_new = shadow.sequence, choice not in self._shadows
        self._shadows[choice], new = shadow, target.token_ids[len(sequence.token_ids) :]
        self._settle(shadow, new[:-1])
        sequence.token_ids += new
        unknown = max(sequence.token_ids if is_new else new) >= self._vocab_size
        if (
            unknown
            or sequence.num_tokens > sequence.max_length
            or (is_new and not blocks.admit(sequence))
        ):
            self._give_up(choice)
        return choice in self._shadows

    def _give_up(self, choice: Choice) -> None:
        self.forget(choice)
        self._unfit.add(choice)

    def _settle(self, shadow: _Shadow, token_ids: Collection[int]) -> None:
        """It keeps what it has computed of the guesses that were these tokens."""
        if shadow.end:
            start = len(shadow.sequence.token_ids)
            same = (a == b for a, b in zip(shadow.guesses, token_ids, strict=False))
            self._blocks.settle_draft(shadow.sequence, start, start + [*same, False].index(False))
            shadow.guesses, shadow.end = [], 0

    def _catch_up(self, choices: list[Choice]) -> dict[Choice, Tensor]:
        """The hidden state of each one's last token."""
        ready: dict[Choice, Tensor] = {}
        while behind := [x for x in choices if x in self._shadows and x not in ready]:
            budget, chunks = self.runner.max_step_tokens, {}
            for choice in behind:
                if not self._blocks.grow(sequence := self._shadows[choice].sequence):
                    self._give_up(choice)
                elif budget:
                    start = sequence.num_computed
                    end = self._blocks.chunk_end(sequence, min(sequence.num_tokens, start + budget))
                    sequence.num_computed, budget = end, budget - (end - start)
                    chunks[choice] = Chunk(sequence, start, end, end == sequence.num_tokens)
                    self._blocks.publish(sequence)
            if chunks:
                hidden = self._run([*chunks.values()])
                ends = accumulate(x.end - x.start for x in chunks.values())
                for (choice, chunk), end in zip(chunks.items(), ends, strict=True):
                    if chunk.samples:
                        ready[choice] = hidden[end - 1 : end].clone()
        return ready

    def _run(self, chunks: list[Chunk]) -> Tensor:
        tokens = sum(x.end - x.start for x in chunks)
        return self.runner.run(SchedulerOutput(tuple(chunks), tokens, self._blocks.take_copies()))

    def _draw(self, choices: list[Choice], hidden: Tensor) -> dict[Choice, Guess]:
        states = [x.sampling.ahead(len(self._shadows[x].guesses), logprobs=0) for x in choices]
        drawn = self._sampler.sample(self._decoder.logits(hidden), states)
        DeviceEvent(hidden.device).wait()
        guesses = {}
        for choice, (token_id, entry) in zip(choices, drawn.read(), strict=True):
            if entry and NO_TOKEN < token_id < self._vocab_size:
                level = round(math.exp(entry.logprob or 0) * _CONFIDENCE_LEVELS)
                kind = "model", level, choice.sampling.is_sampled
                guesses[choice] = Guess(
                    token_id, Evidence(kind, 0.3 + 0.65 * level / _CONFIDENCE_LEVELS)
                )
        return guesses

    def _note_time(self, seconds: float, lag: int, sequences: int) -> None:
        if lag > 16 * sequences:
            self.token_s = seconds / lag
        else:
            usual = self.round_s or seconds
            self.round_s = usual + (min(seconds, 2 * usual) - usual) / 4
