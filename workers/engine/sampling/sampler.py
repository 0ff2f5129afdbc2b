"""Chooses a token for every row of a batch at once, and reads off log-probabilities.

A draw is the arg max of the scores plus Gumbel noise that is keyed on the seed, the choice, the
position and the token id. No generator has state, so batching, preemption and a change of worker
cannot change a draw.

Nothing here waits for the device. Results are queued for the host, and read when they are due.
"""

import copy
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from volery.common.text.vocabulary import Vocabulary
from volery.kernels.reference import Kernels
from volery.protos.api.outputs import Logprob
from volery.protos.api.sampling import SamplingParams
from volery.workers.devices import download, upload, upload_together
from volery.workers.engine.grammar.matcher import Matcher, compute_masks
from volery.workers.engine.sampling.bans import Bans
from volery.workers.engine.sampling.penalties import Penalties, PenaltyTable

NO_TOKEN = -1  # the row's scores were not numbers, or all its tokens were ruled out
LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity
GREEDY_BELOW = 1e-5  # a lower temperature would only overflow the scores


class SamplingState:
    """One choice's parameters, and the history that its penalties need."""

    def __init__(self, params: SamplingParams, prompt_ids: Sequence[int], seed: int, index: int):
        self.params = params
        self.matcher: Matcher | None = None  # its grammar's state
        self.bans: Bans | None = None
        self._stream = (seed, index)
        self._position = len(prompt_ids)
        self.penalties = Penalties.of(params, prompt_ids)
        self.settings = struct.pack(  # packed once, as each step needs them all
            "4d",
            params.temperature,
            math.log(params.min_p) if params.min_p else -math.inf,
            params.top_k if params.top_k > 0 else math.inf,
            max(params.top_p, 1e-30),  # 0 keeps the best token
        )

    @property
    def is_sampled(self) -> bool:
        return self.params.temperature >= GREEDY_BELOW

    @property
    def has_history(self) -> bool:
        """Whether a draw depends on the tokens before it other than through the logits."""
        return bool(self.matcher or self.penalties or self.bans)

    def ahead(self, tokens: int, logprobs: int | None = None) -> "SamplingState":
        """For a draw so many tokens on, with that position's noise and with no history."""
        state = copy.copy(self)
        state.matcher = state.penalties = state.bans = None
        state._position += tokens
        if logprobs is not None:
            state.params = replace(self.params, logprobs=logprobs)
        return state

    def record(self, token_id: int) -> None:
        self._position += 1
        if self.matcher:
            self.matcher.consume_token(token_id)
        if self.penalties:
            self.penalties.record(token_id)
        if self.bans:
            self.bans.record(token_id)

    def noise_key(self) -> int:
        return xxh3_64_intdigest(struct.pack("<qqq", *self._stream, self._position)) - 2**63


class Draw(NamedTuple):
    token_id: int
    logprob: Logprob | None


class Drawn(NamedTuple):
    token_ids: Tensor  # on the device
    read: Callable[[], list[Draw]]  # once the device has caught up


class Sampler:
    def __init__(self, kernels: Kernels, vocabulary: Vocabulary, max_running: int) -> None:
        self._kernels = kernels
        self._vocabulary = vocabulary
        self._spare_ids = self._tensor(vocabulary.spare_ids, torch.long)
        self._penalties = PenaltyTable(kernels, max_running, len(vocabulary.pieces))

    def sample(self, logits: Tensor, states: list[SamplingState]) -> Drawn:
        """`logits` is float32 [rows, vocab], and is overwritten."""
        wanted = {i: n for i, s in enumerate(states) if (n := s.params.logprobs) is not None}
        if wanted:
            unchanged = logits[scored := self._tensor(list(wanted), torch.long)]

        self._penalties.apply(logits, [state.penalties for state in states])
        self._constrain(logits, states)
        self._ban(logits, states)
        if len(self._spare_ids):
            logits.index_fill_(1, self._spare_ids, -torch.inf)
        best, tokens = logits.max(dim=1)
        if rows := [i for i, s in enumerate(states) if s.is_sampled]:
            some = self._tensor(rows, torch.long) if len(rows) < len(states) else slice(None)
            scores = logits[some].sub_(best[some, None])
            tokens[some] = self._draw(scores, [states[i] for i in rows])

        entries: Callable[[], list[Logprob]] = list
        if wanted:
            known = tokens[scored].clamp(max=logits.shape[1] - 1)  # NaN may give any id
            entries = self.logprobs(unchanged, known, list(wanted.values()))
        on_host = download(tokens := torch.where(best.isfinite(), tokens, NO_TOKEN))

        def read() -> list[Draw]:
            logprobs = dict(zip(wanted, entries(), strict=True))
            return [Draw(token, logprobs.get(i)) for i, token in enumerate(on_host.tolist())]

        return Drawn(tokens, read)

    def logprobs(
        self, logits: Tensor, token_ids: Tensor, num_top: list[int]
    ) -> Callable[[], list[Logprob]]:
        """Each row's log-probability of its token, with the row's `num_top` likeliest tokens."""
        table = logits.log_softmax(dim=1)
        own = table.gather(1, token_ids[:, None])[:, 0].nan_to_num(LOWEST_LOGPROB)
        table.index_fill_(1, self._spare_ids, -torch.inf)
        top = table.topk(min(max(num_top), table.shape[1]), dim=1)
        columns, label = list(map(download, (token_ids, own, *top))), self._vocabulary.label
        return lambda: [
            Logprob(
                token,
                max(value, LOWEST_LOGPROB),
                label(token),
                tuple(
                    Logprob(other, other_value, label(other))
                    for other, other_value in zip(others[:n], values, strict=False)
                    if other_value > LOWEST_LOGPROB
                ),
            )
            for n, token, value, values, others in zip(
                num_top, *(column.tolist() for column in columns), strict=True
            )
        ]

    def _constrain(self, logits: Tensor, states: list[SamplingState]) -> None:
        """The masks travel to the device as bits."""
        if not (matchers := {i: s.matcher for i, s in enumerate(states) if s.matcher}):
            return
        masks = compute_masks(list(matchers.values()))
        packed = torch.frombuffer(bytearray().join(masks), dtype=torch.uint8)
        bits = self._tensor([1 << i for i in range(8)], torch.uint8)
        banned = (self._tensor(packed, torch.uint8)[:, None] & bits == 0).view(len(masks), -1)
        rows = self._tensor(list(matchers), torch.long)
        logits[rows] = logits[rows].masked_fill_(banned[:, : logits.shape[1]], -torch.inf)

    def _ban(self, logits: Tensor, states: list[SamplingState]) -> None:
        banned = {row: s.bans.token_ids() for row, s in enumerate(states) if s.bans}
        if any(map(len, banned.values())):
            rows = np.repeat([*banned], [*map(len, banned.values())])
            ids = np.concatenate([*banned.values()])
            logits[tuple(upload_together([rows, ids], logits.device))] = -torch.inf

    def _draw(self, scores: Tensor, states: list[SamplingState]) -> Tensor:
        """Each row of `scores` has its best at 0, so min-p's floor is log(min_p)."""
        settings = np.frombuffer(b"".join([state.settings for state in states])).reshape(-1, 4).T
        floats, vocab = settings[[0, 1, 3]].astype(np.float32), scores.shape[1]
        counts = settings[2].clip(max=vocab).astype(np.int32)
        limited = np.flatnonzero((counts < vocab) | (floats[2] < 1))
        noise = np.array([state.noise_key() for state in states], np.int64)
        arrays = [floats, counts, limited, noise]
        (temperature, floor, top_p), top_k, rows, keys = upload_together(arrays, scores.device)
        scores /= temperature[:, None]
        if len(rows):
            cut = rows if len(rows) < len(states) else slice(None)
            least = self._kernels.score_floor(scores[cut], top_k[cut], top_p[cut])
            floor[cut] = torch.maximum(floor[cut], least)
        return self._kernels.gumbel_argmax(scores, floor, keys)

    def _tensor(self, values: Sequence[int] | Tensor, dtype: torch.dtype) -> Tensor:
        return upload(values, dtype, self._kernels.device)
