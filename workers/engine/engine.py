"""The engine: each step is schedule, run, update.

With `overlap`, a step's update waits until the next step has been queued, so the host works while
the device does:

    device   | model 1            | draw 1 | model 2              | draw 2 | model 3
    host        queue model 2, wait        | update 1, queue draw 2, schedule, queue model 3, wait

Model 2 takes its tokens from draw 1 on the device. Draw 2 is queued after update 1, so grammars and
penalties see every token. A sequence that stops early has one more token computed, and not drawn.

A step with drafts is read at once, since the next one depends on how much of them was right.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Sequence as Items
from os import PathLike, fspath
from typing import NamedTuple

import torch
from torch import Tensor

from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import InvalidRequest, SetupError, failure
from volery.protos.api.outputs import Logprob, Output, extend_output
from volery.protos.api.request import Adapter, Request
from volery.protos.api.sampling import ModelLimits, SamplingParams, check_request, check_token_ids
from volery.protos.wire.frames import Load
from volery.workers.devices import DeviceEvent, upload
from volery.workers.engine.execution.memory import LOGPROB_ROWS
from volery.workers.engine.execution.runner import ModelRunner
from volery.workers.engine.execution.transfers import Transfers, tier_bytes
from volery.workers.engine.grammar import Grammars, Matcher, is_constrained
from volery.workers.engine.sampling.bans import BadWords
from volery.workers.engine.sampling.choice import Choice
from volery.workers.engine.sampling.drawing import Drawing
from volery.workers.engine.sampling.sampler import Draw, Sampler
from volery.workers.engine.scheduling.batching import make_scheduler
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.engine.speculation.speculator import Speculator
from volery.workers.kv.sequence import Sequence
from volery.workers.models.adapters.cache import AdapterCache
from volery.workers.models.adapters.files import AdapterWeights
from volery.workers.models.decoder import Decoder
from volery.workers.models.loader import check_generates, load_model
from volery.workers.options import EngineOptions

_NOT_SPLIT = "adapters are not split over devices, and this model has tensor_parallel"
_NO_SLOTS = "there is no room for adapters on the device: start with max_loras, or with --lora"


class _Queued(NamedTuple):
    """A step whose results the host has not read."""

    draws: Iterable[tuple[Choice, Draw]]
    prompt_logprobs: list[tuple[Choice, Callable[[], list[Logprob]]]]
    work: SchedulerOutput
    start: DeviceEvent
    end: DeviceEvent


class Engine:
    """Serves many requests at once from one model on one device. Use it from one thread.

    Make one with `Engine.load`. The constructor and the attributes `options`, `runner`,
    `scheduler`, `speculator`, `transfers`, `grammars` and `adapters` are internal.
    """

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        options: EngineOptions,
        share: float = 1,
        spare_bytes: int = 0,
    ) -> None:
        """`spare_bytes` are kept out of the KV pool, for the worker's pipelines."""
        check_generates(decoder.config)
        self._device = device = decoder.kernels.device
        self.options = options
        self.speculator = speculator = Speculator.of(decoder, vocabulary, options, share)
        spare_bytes += speculator.spare_bytes if speculator else 0
        spare_bytes += tier_bytes(decoder, options)
        self.runner = runner = ModelRunner(decoder, options, share, spare_bytes)
        self.transfers = transfers = Transfers.of(runner, options)
        self.scheduler = make_scheduler(
            options,
            blocks := runner.cache.blocks,
            time.monotonic,
            max_running=runner.max_running,
            max_step_tokens=runner.max_step_tokens,
            on_gpu=decoder.on_gpu,
            adapter_slots=runner.adapter_slots,
            tiers=transfers.tiers if transfers else None,
        )
        self._overlap = device.type == "cuda" if options.overlap is None else options.overlap
        self._queued: _Queued | None = None
        self._steps = self._computed = 0  # the second in tokens
        self._step_began = 0.0
        kv_tokens = runner.cache.num_tokens
        longest = blocks.max_length if blocks.max_length > kv_tokens else 0
        self.limits = ModelLimits(
            decoder.config.vocab_size, decoder.max_context, kv_tokens, longest
        )
        self.grammars = Grammars(vocabulary, decoder.config.eos_ids)
        refusal = _NOT_SPLIT if decoder.tp_group else _NO_SLOTS * (not runner.adapter_slots)
        self.adapters = AdapterCache(
            decoder.config, options.max_lora_rank, decoder.kernels.dtype, refusal
        )
        self._adapter_of: dict[str, AdapterWeights] = {}  # by unfinished request
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._sampler = Sampler(decoder.kernels, vocabulary, options.max_running)
        self._requests: dict[str, set[Choice]] = {}  # the unfinished choices of each
        self._choices: dict[Sequence, Choice] = {}

    @classmethod
    def load(
        cls, model: str | PathLike[str], options: EngineOptions | None = None, *, share: float = 1
    ) -> "Engine":
        """Load a hub name or a folder. `share` is this engine's part of the device's memory.

        Raises SetupError for a model or an option that cannot be used.
        """
        options = options or EngineOptions()
        loaded = load_model(fspath(model), options)
        return cls(loaded.decoder, loaded.vocabulary, options, share)

    def load_adapter(self, source: str | PathLike[str]) -> Adapter:
        """Read a LoRA adapter from a folder or the hub, for requests to name. Raises SetupError."""
        return self.adapters.read(fspath(source))[0]

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._requests)

    @property
    def has_work(self) -> bool:
        """Internal: whether a step would do anything, if only to look after copies."""
        return self.busy or bool(self.transfers and self.transfers.busy)

    def close(self) -> None:
        """Finish writing the disk tier, and leave its folder to the next engine."""
        if self.transfers:
            self.transfers.mover.close()

    def usage(self) -> Load:
        return self.scheduler.usage()._replace(steps=self._steps, computed_tokens=self._computed)

    def add(self, request: Request, matcher: Matcher | None = None) -> None:
        """Queue a request. Raises InvalidRequest, and changes nothing, if it cannot be served.

        `matcher` is internal: the request's grammar, if another thread has compiled it.
        """
        if request.id in self._requests:
            raise InvalidRequest("id", f"{request.id!r} belongs to an unfinished request")
        params = request.params
        check_request(request.prompt_ids, params, self.limits)
        if not matcher and is_constrained(request):
            matcher = self.grammars.matcher(request)
        seed = secrets.randbits(63) if params.seed is None else params.seed
        choices, bad_words = [], BadWords(params.bad_words, self._vocabulary)
        for index, done in request.unfinished().items():
            choice = Choice(
                request,
                index,
                seed=seed,
                max_length=self.limits.max_length,
                eos_ids=self._decoder.config.eos_ids,
                vocabulary=self._vocabulary,
                bad_words=bad_words,
            )
            choice.sampling.matcher = matcher.deep_copy() if matcher else None
            check_token_ids("resumed", done, self.limits.vocab_size)
            choice.resume(done)
            choices.append(choice)
        if request.adapter:
            try:
                self._adapter_of[request.id] = self.adapters.get(request.adapter)
            except SetupError as error:
                raise InvalidRequest("adapter", str(error)) from error
        for choice in choices:
            self._requests.setdefault(request.id, set()).add(choice)
            self._choices[choice.sequence] = choice
            self.scheduler.add(choice.sequence)

    def cancel(self, request_id: str) -> None:
        """Drop a request and free its blocks. An unknown or finished id is ignored."""
        for choice in list(self._requests.get(request_id, ())):
            self._end(choice)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Run the model once, and return an output for each token that a choice has gained.

        With `overlap`, the outputs are those of the step before.
        """
        if not self._queued:
            self._step_began = time.perf_counter()
        if not (transfers := self.transfers):
            return self._run(self.scheduler.schedule())
        transfers.collect()
        try:
            outputs = self._run(work := transfers.start_loads(self.scheduler.schedule()))
        except BaseException:
            transfers.tiers.saves.stop()
            raise
        transfers.start_saves()
        transfers.collect(wait=not (work.chunks or outputs))
        return outputs

    def generate(
        self,
        prompts: Items[Items[int]],
        params: SamplingParams | Items[SamplingParams] | None = None,
        adapter: Adapter | Items[Adapter | None] | None = None,
    ) -> list[Output]:
        """Run prompts of token ids to their end, on an idle engine.

        Returns a joined output for each choice of each prompt, in order. `params` and `adapter`
        are each one for all, or one for each.
        """
        if self.busy:
            raise RuntimeError("generate() would swallow the outputs of the unfinished requests")
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        adapters = [adapter] * len(prompts) if isinstance(adapter, Adapter | None) else adapter
        # Joined as they come: an object kept for each token sets off full garbage collections.
        wholes: dict[str, dict[int, Output]] = {str(i): {} for i in range(len(prompts))}
        try:
            for request_id, prompt, own, lora in zip(
                wholes, prompts, params, adapters, strict=True
            ):
                self.add(Request(request_id, prompt, own, batch="generate", adapter=lora))
            while self.busy:
                for output in self.step():
                    if output.error:
                        raise failure(output.error, output.error_field)
                    whole = wholes[output.request_id].setdefault(output.index, output)
                    if whole is not output:
                        extend_output(whole, output)
        finally:
            for request_id in wholes:
                self.cancel(request_id)
        return [choices[index] for choices in wholes.values() for index in sorted(choices)]

    def _run(self, work: SchedulerOutput) -> list[Output]:
        if not work.chunks:
            return self._update()
        drafts = self.speculator and self.speculator.plan(work, self._choices, bool(self._queued))
        if drafts:
            work = self.scheduler.batch.add_drafts(work, drafts)
        self._steps, self._computed = self._steps + 1, self._computed + work.num_tokens
        overlaps = self._overlap and drafts is None
        for slot, digest in self.scheduler.adapters.take_unloaded().items():
            weights = self.adapters.find(digest)
            assert weights, "its requests hold it"
            self.runner.load_adapter(slot, weights)
        start = DeviceEvent(self._device)
        hidden = self.runner.run(work)
        outputs = self._update()
        self._queued = self._draw(work, hidden, start, overlaps)
        return outputs if overlaps else outputs + self._update()

    def _draw(
        self, work: SchedulerOutput, hidden: Tensor, start: DeviceEvent, overlaps: bool
    ) -> _Queued:
        drafts: dict[Choice, Items[int]] = {}
        rows: list[int] = []
        scored, row = [], 0
        for chunk in work.chunks:
            first, row = row, row + chunk.end - chunk.start
            if not (choice := self._choices.get(chunk.sequence)):
                continue  # it stopped in the step before
            if choice.waited_s is None:
                choice.waited_s = start.made - choice.made
            if chunk.scored:
                scored += [(choice, x) for x in self._score(choice, chunk, hidden[first:row])]
            if chunk.samples:
                drafts[choice] = chunk.draft
                rows += range(row - 1 - len(chunk.draft), row)
        draws: Iterable[tuple[Choice, Draw]] = ()
        if drafts:
            last = hidden if len(rows) == row else hidden[upload(rows, torch.long, self._device)]
            draws = Drawing(self._sampler, self._decoder.logits(last), drafts)
            if overlaps:
                self.runner.expect([choice.sequence for choice in drafts], draws.token_ids)
        return _Queued(draws, scored, work, start, DeviceEvent(self._device))

    def _score(
        self, choice: Choice, chunk: Chunk, hidden: Tensor
    ) -> Iterator[Callable[[], list[Logprob]]]:
        """The logprobs of the prompt's tokens."""
        for first in chunk.scored[::LOGPROB_ROWS]:
            last = min(first + LOGPROB_ROWS, chunk.scored.stop)
            logits = self._decoder.logits(hidden[first - chunk.start : last - chunk.start])
            following = chunk.sequence.token_ids[first + 1 : last + 1]
            num_top = [choice.sampling.params.prompt_logprobs or 0] * (last - first)
            yield self._sampler.logprobs(
                logits, upload(following, torch.long, self._device), num_top
            )

    def _update(self) -> list[Output]:
        """Wait for the queued step, if there is one, and act on its tokens."""
        step, self._queued = self._queued, None
        if not step:
            return []
        step.end.wait()
        for choice, logprobs in step.prompt_logprobs:
            choice.prompt_logprobs += logprobs()
        outputs: list[Output] = []
        accepted: dict[Sequence, list[int]] = {}
        ended: list[Choice] = []
        for choice, draw in step.draws:
            if failed := choice.failure(draw):
                outputs.append(failed)
                for sibling in self._requests[choice.request_id]:
                    ended += [sibling] * (not sibling.ended)
                    sibling.ended = True
                continue
            outputs.append(choice.emit(draw))
            accepted.setdefault(choice.sequence, []).append(draw.token_id)
            if choice.ended:
                ended.append(choice)
        self.scheduler.update(step.work, accepted, step.end.seconds_since(step.start))
        if self.speculator:
            began, self._step_began = self._step_began, time.perf_counter()
            self.speculator.observe(step.work, len(outputs), self._step_began - began)
        for choice in ended:
            self._end(choice)
        return outputs

    def _end(self, choice: Choice) -> None:
        choice.ended = True
        self.scheduler.remove(choice.sequence)
        if self.speculator:
            self.speculator.forget(choice)
        del self._choices[choice.sequence]
        siblings = self._requests[choice.request_id]
        siblings.remove(choice)
        if not siblings:
            del self._requests[choice.request_id]
            self._adapter_of.pop(choice.request_id, None)
        if not self._requests:
            self._queued = None
