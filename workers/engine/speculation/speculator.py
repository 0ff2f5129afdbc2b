"""Decides which guesses a step checks.

A guess is drafted if the chance that it is accepted is above what its place in the step costs. Both
are measured, so drafts grow while the device has time to spare and guesses are right, and shrink to
none in a full batch. Nothing here can change a token: see sampling/drawing.py.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from volery.common.text.vocabulary import Vocabulary
from volery.common.userfiles import blaming
from volery.workers.engine.grammar.matcher import compute_forced
from volery.workers.engine.sampling.choice import Choice
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.engine.speculation.chances import Chances, Evidence, Guess
from volery.workers.engine.speculation.costs import DraftCosts, Prices
from volery.workers.engine.speculation.draft_model import DraftModel
from volery.workers.engine.speculation.suffix import MOST_VOCABULARY, Answers, SuffixMatcher
from volery.workers.kv.sequence import Sequence
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

MOST_DRAFT_TOKENS = 23
_FRUITLESS_SHARE = 0.005  # of the time may go to looking for drafts and finding none
_FORCED = Evidence("forced", 0.95)
_ANY_OF_THE_MODEL = Evidence("model", 0.7)  # a guess that it has yet to make
_MODEL_RETRY_STEPS = 256  # after so many without the model, its poor record and its times fade
_USUAL_GAIN = 32  # tokens: what a choice's catching up must cost less than

Drafts = dict[Sequence, list[int]]


@dataclass(slots=True)
class _Guessing:
    matcher: SuffixMatcher
    position: int = 0  # of the latest guesses
    guesses: list[Guess] = field(default_factory=list)
    by_model: list[Guess] = field(default_factory=list)


class Speculator:
    def __init__(
        self, model: DraftModel | None, vocabulary: Vocabulary, is_recurrent: bool
    ) -> None:
        self._pieces = vocabulary.pieces
        self.model, self.costs = model, DraftCosts()
        self._is_recurrent = is_recurrent
        self._chances, self._answers = Chances(), Answers()
        self._choices: dict[Choice, _Guessing] = {}
        self._rest_until = 0.0
        self._steps_without_model = 0
        self._guessing_s = 0.0  # the model's, for the step under way

    @classmethod
    def of(
        cls, decoder: Decoder, vocabulary: Vocabulary, options: EngineOptions, share: float
    ) -> "Speculator | None":
        """None if it is off. Raises SetupError."""
        if options.drafter(decoder.on_gpu) == "off" or decoder.config.vocab_size > MOST_VOCABULARY:
            return None
        with blaming(f"--speculate {options.speculate}: "):
            model = (
                DraftModel(x, vocabulary, options, share) if (x := options.draft_model) else None
            )
        return cls(model, vocabulary, decoder.config.is_recurrent)

    @property
    def spare_bytes(self) -> int:
        """That it will take, and that the device does not count yet."""
        return self.model.spare_bytes if self.model else 0

    def plan(
        self, work: SchedulerOutput, choices: Mapping[Sequence, Choice], in_flight: bool
    ) -> Drafts | None:
        """None if no draft would pay. While a step is `in_flight` there are none either, as its
        tokens are unknown; but an empty result says that it is worth waiting for them."""
        start = time.perf_counter()
        if self._rests() or not all(map(_decodes, work.chunks)):
            return None
        if not (prices := self.costs.prices(len(work.chunks))):
            return None
        if self._is_recurrent:  # which computes a draft again if any of it is wrong
            prices = prices._replace(other_token=2 * prices.other_token, num_spare=0)
        if min(prices.token(0), prices.other_token) >= 1:  # not even a certain guess would pay
            return None
        own = [choices[x.sequence] for x in work.chunks if x.end == x.start + 1]
        guesses = self._guess_freely(own)
        wanted = self._worth_the_model(guesses, prices)
        if wanted and not in_flight:
            guesses |= self._ask_model(wanted, prices)
        drafts, gain = self._choose(guesses, prices)
        if gain > prices.entry or wanted:
            return {} if in_flight else drafts
        self._rest_until = start + (time.perf_counter() - start) / _FRUITLESS_SHARE
        return None

    def observe(self, work: SchedulerOutput, drawn: int, seconds: float) -> None:
        """`seconds` are all that the step has taken, its planning too."""
        guessing_s, self._guessing_s = self._guessing_s, 0
        seconds, sequences = max(seconds - guessing_s, 1e-6), len(work.chunks)
        self.costs.note_step(work.num_tokens, seconds)
        if all(map(_decodes, work.chunks)):
            drafted = work.num_tokens - sequences
            self.costs.note_decoding(sequences, drafted, drawn, seconds, guessing_s)

    def forget(self, choice: Choice) -> None:
        """It has ended."""
        self._choices.pop(choice, None)
        if self.model:
            self.model.forget(choice)
        sequence = choice.sequence
        if len(answer := sequence.token_ids[sequence.num_prompt_tokens :]) > 2:
            self._answers.add(_owner(sequence), answer)

    def _choose(self, guesses: dict[Choice, list[Guess]], prices: Prices) -> tuple[Drafts, float]:
        """The likeliest, for as long as each is worth its price; and what they gain in all."""
        least = min(prices.token(0), prices.other_token)
        offers = [
            (chance, choice.sequence, guess.token_id)
            for choice, own in guesses.items()
            for guess, chance in zip(
                own, takewhile(least.__lt__, self._chances.along(own)), strict=False
            )
        ]
        drafts: Drafts = {}
        gain = 0.0
        for drafted, (chance, sequence, token_id) in enumerate(sorted(offers, key=lambda x: -x[0])):
            if chance <= prices.token(drafted):
                break
            drafts.setdefault(sequence, []).append(token_id)
            gain += chance - prices.token(drafted)
        return drafts, gain

    def _rests(self) -> bool:
        return time.perf_counter() < self._rest_until

    def _guess_freely(self, choices: list[Choice]) -> dict[Choice, list[Guess]]:
        """What a grammar forces, or else what a suffix suggests."""
        matchers = {x: x.sampling.matcher for x in choices if x.sampling.matcher}
        texts = compute_forced([*matchers.values()], self._pieces, MOST_DRAFT_TOKENS)
        forced = dict(zip(matchers, texts, strict=True))
        guesses = {}
        for choice in choices:
            state, sequence = self._checked(choice), choice.sequence
            if tokens := forced.get(choice):
                state.guesses = [Guess(x, _FORCED) for x in tokens]
            else:
                answers = self._answers.of(_owner(sequence))
                state.guesses = state.matcher.guess(sequence.token_ids, answers, MOST_DRAFT_TOKENS)
            guesses[choice] = state.guesses
        return guesses

    def _checked(self, choice: Choice) -> _Guessing:
        """Its state, once its last guesses have been held against what followed."""
        if not (state := self._choices.get(choice)):
            state = self._choices[choice] = _Guessing(SuffixMatcher(choice.sampling.is_sampled))
        token_ids = choice.sequence.token_ids
        following = token_ids[state.position : state.position + MOST_DRAFT_TOKENS]
        self._chances.check(state.guesses, following)
        self._chances.check(state.by_model, following)
        self._chances.check(
            [x._replace(evidence=_ANY_OF_THE_MODEL) for x in state.by_model], following
        )
        state.position, state.by_model = len(token_ids), []
        return state

    def _worth_the_model(self, guesses: dict[Choice, list[Guess]], prices: Prices) -> list[Choice]:
        if not (model := self.model):
            return []
        self._steps_without_model += 1
        chance = self._chances.of(_ANY_OF_THE_MODEL)
        if self._steps_without_model > _MODEL_RETRY_STEPS:
            chance = max(chance, _ANY_OF_THE_MODEL.prior)
            model.round_s, model.token_s = 0.99 * model.round_s, 0.99 * model.token_s

        def needs_it(choice: Choice) -> bool:
            sequence = choice.sequence
            left = sequence.max_length - sequence.num_tokens
            catching_up = model.lag(choice) * model.token_s * prices.second
            is_guessed = next(self._chances.along(guesses[choice]), 0) > chance
            return not is_guessed and catching_up < min(_USUAL_GAIN, left / 4)

        wanted = list(filter(needs_it, guesses))
        gain = len(wanted) * (chance - prices.token(len(wanted) - 1))
        return wanted if gain > model.round_s * prices.second + prices.entry else []

    def _ask_model(self, choices: list[Choice], prices: Prices) -> dict[Choice, list[Guess]]:
        """It goes on while one more round is expected to pay."""
        assert self.model
        start, self._steps_without_model = time.perf_counter(), 0
        chances = dict.fromkeys(choices, 1.0)
        usual = self._chances.of(_ANY_OF_THE_MODEL)
        drafted = 0
        for guesses in self.model.rounds(choices, MOST_DRAFT_TOKENS):
            price = prices.token(drafted := drafted + len(guesses))
            for choice, guess in list(guesses.items()):
                self._choices[choice].by_model.append(guess)
                chances[choice] *= self._chances.of(guess.evidence)
                if chances[choice] * usual <= price:
                    del guesses[choice]
            gain = sum(chances[x] * usual - price for x in guesses)
            if gain <= self.model.round_s * prices.second:
                break
        self._guessing_s = time.perf_counter() - start
        return {x: own for x in choices if (own := self._choices[x].by_model)}


def _decodes(chunk: Chunk) -> bool:
    is_short = chunk.end - chunk.start <= MOST_DRAFT_TOKENS + 1
    return chunk.samples and is_short and chunk.start >= chunk.sequence.num_prompt_tokens


def _owner(sequence: Sequence) -> tuple[str, bytes]:
    return sequence.owner if sequence.has_tenant else "", sequence.namespace
