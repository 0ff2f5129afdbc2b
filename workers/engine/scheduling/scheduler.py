"""Chooses each step's work under one token budget. Its queue says who starts next.

A sequence's computed tokens catch up with its length, so a long prompt is cut into chunks that
share steps with other sequences' decoding. When the pool runs out, the youngest running sequence
goes back to the head of the queue, and later recomputes what the cache has not kept. The oldest is
never preempted, so every sequence that fits the pool finishes.

While the batch is full, shares.py may overrule both the queue and the choice of whom to preempt.
overtaking.py lets quick sequences past a slow one. A sequence whose prefix is worth loading from a
tier leaves the queue when the load begins, and joins the batch when it ends.

Background sequences take what the others leave. They have a queue of their own, start only while
nobody else waits, get the last of each step's budget, and are preempted first and at once:
for their places, their blocks or their adapters' slots.

A step counts as done once it is scheduled. The next one may therefore be scheduled before its
sampled tokens are known. The caller must run every step that it is given, in order. Only a step
with drafts must be updated before the next is scheduled.
"""

from collections.abc import Callable, Mapping

from volery.protos.api.request import OVERTAKING_RATIO
from volery.protos.wire.frames import CacheChanges, Load
from volery.workers.engine.scheduling.adapters import AdapterSlots
from volery.workers.engine.scheduling.batch import Batch, StepPlan
from volery.workers.engine.scheduling.output import SchedulerOutput
from volery.workers.engine.scheduling.overtaking import Overtaking
from volery.workers.engine.scheduling.queue import FcfsQueue, Queue
from volery.workers.engine.scheduling.shares import FairShares
from volery.workers.engine.scheduling.speed import Speedometer
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.tiers.planner import PrefixLoad, Tiers


class Scheduler:
    def __init__(
        self,
        blocks: BlockManager,
        queue: Queue,
        max_running: int,
        max_step_tokens: int,
        shares: FairShares | None = None,
        adapter_slots: int = 0,
        overtaking: Overtaking | None = None,
        tiers: Tiers | None = None,
    ) -> None:
        self.blocks = blocks
        self.queue = queue
        self.tiers, self._overtaking = tiers, overtaking
        self.adapters = AdapterSlots(adapter_slots)
        self._max_running = min(max_running, max_step_tokens)
        self.max_step_tokens = max_step_tokens
        self._speed = Speedometer(max_step_tokens)
        self.batch = Batch(blocks, max_step_tokens)
        self._loading: dict[Sequence, PrefixLoad] = {}  # each with its load, or one that it shares
        self._no_room_for: Sequence | None = None  # not worth trying until the batch changes,
        self._in_use_then = 0  # or windows have given up blocks
        self._pins: dict[Sequence, Callable[[], None]] = {}  # each lets go of what is held for one
        self._shares = shares or FairShares()
        self._full = False  # the last step had no place or no blocks for one more sequence
        self._claimant: Sequence | None = None  # it starts before anyone in the queue
        self._background_queue = FcfsQueue()  # the router has put them in order of prefix
        self._background_running: dict[Sequence, None] = {}  # oldest first
        self._kept_out: Sequence | None = None  # of the last step, for lack of blocks
        self._has_preempted = False  # for this step
        self.num_preemptions = 0  # not of background sequences, which are there to give way

    @property
    def num_running(self) -> int:
        return len(self.batch)

    @property
    def num_waiting(self) -> int:
        queued = len(self.queue) + len(self._background_queue)
        return queued + self.adapters.num_waiting + len(self._loading)

    @property
    def _has_a_place(self) -> bool:
        return len(self.batch) + len(self._loading) < self._max_running

    def take_changes(self) -> list[CacheChanges]:
        """How the pool and the tiers have changed since the last call."""
        own = self.blocks.changes.take()
        return [*filter(None, [own]), *(self.tiers.take_changes() if self.tiers else ())]

    def usage(self) -> Load:
        tiers, speed = self.tiers, self._speed.tokens_per_s
        return Load(
            running=self.num_running,
            waiting=self.num_waiting,
            kv_blocks_in_use=self.blocks.num_in_use,
            kv_blocks_cached=self.blocks.num_cached,
            preemptions=self.num_preemptions,
            tip_tokens=self.queue.tip_tokens,
            stop_share=self.queue.stop_share,
            tokens_per_s=speed,
            prefilled_tokens=self.batch.prefilled_tokens,
            contested_share=self._shares.contested_share() if self._full else 0,
            adapters=self.adapters.digests,
            draft_tokens=self.batch.num_drafted,
            accepted_draft_tokens=self.batch.num_accepted,
            loaded_tokens=tiers.loaded_tokens if tiers else (),
            source_costs=tiers.source_costs(speed) if tiers else (),
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.max_length > self.blocks.max_length:
            raise ValueError("the sequence can never fit the pool")
        if self.adapters.acquire(sequence):
            self._enqueue(sequence)

    def _queue_of(self, sequence: Sequence) -> Queue:
        return self._background_queue if sequence.precedence.background else self.queue

    def _enqueue(self, sequence: Sequence) -> None:
        self._queue_of(sequence).add(sequence)
        self._shares.wait(sequence)
        self.blocks.expect(sequence)
        if self._overtaking and not sequence.precedence.background:
            self._overtaking.wait(sequence, self._tokens_to_compute(sequence))
        if sequence.pinned_blocks:
            self._pins[sequence] = self.blocks.pin(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence in any state. Its full blocks stay in the cache."""
        has_no_slot = sequence.adapter and sequence.adapter_slot < 0
        for other in self.adapters.release(sequence):
            self._enqueue(other)
        if has_no_slot and not sequence.precedence.background:  # so it was in no queue
            return
        self._queue_of(sequence).remove(sequence)
        self._shares.remove(sequence)
        self._background_running.pop(sequence, None)
        if sequence is self._kept_out:
            self._kept_out = None
        if sequence is self._claimant:
            self._claimant = None
        self._no_room_for = None
        self.batch.remove(sequence)
        if self._overtaking:
            self._overtaking.remove(sequence)
        load = self._loading.pop(sequence, None)
        if self.tiers and load and load.sequence is sequence:
            self.tiers.finish(load)
        self.blocks.release(sequence)
        self._unpin(sequence)

    def update(
        self, step: SchedulerOutput, accepted: Mapping[Sequence, list[int]], seconds: float
    ) -> None:
        """The oldest scheduled step has run, and gave these tokens. Remove ended sequences after.

        A sequence gets one token, and one more for each of its draft's that was right.
        """
        self._speed.observe(step.num_tokens, seconds)
        # If the next step is scheduled and has more sequences, this one says nothing of that batch.
        decoding = step.num_tokens == len(step.chunks) >= len(self.batch)
        self.queue.observe(seconds, decoding and not self._background_running)
        self.batch.accept(step, accepted)

    def schedule(self) -> SchedulerOutput:
        self._has_preempted = False
        for sequence in [*filter(self.adapters.has_lost_slot, reversed(self._background_running))]:
            self._preempt(sequence)
        self._end_loads()
        pool_ran_out = self._grow_running()
        if self._no_room_for and self.blocks.num_in_use < self._in_use_then:
            self._no_room_for = None
        if self._background_running:
            self._preempt_background()
        elif self._full:
            self._make_way()
        step, behind = self.batch.begin_step()
        background, self._kept_out = self._background_running, None
        others = [x for x in behind if x not in background]
        self._catch_up(step, others, may_admit=not (pool_ran_out or self._claimant))
        self._admit_in_order(step, self.queue, pool_ran_out)
        for sequence in filter(background.__contains__, behind):
            self.batch.advance(step, sequence, owed=1)
        if not self.queue:
            self._admit_in_order(step, self._background_queue, self._has_preempted)
        self._full = pool_ran_out or self._no_room_for is not None or not self._has_a_place
        copies = self.blocks.take_copies() if step.chunks else ()
        return SchedulerOutput(tuple(step.chunks), self.max_step_tokens - step.budget, copies)

    def _grow_running(self) -> bool:
        """Give each sequence the block that its next token needs, preempting if there is none.
        Returns whether that took more than the background's blocks."""
        ran_out = False
        for sequence in self.batch.growing():
            while (
                sequence in self.batch
                and sequence.num_tokens < sequence.max_length
                and not self.blocks.grow(sequence)
            ):
                if self._background_running:
                    self._preempt(next(reversed(self._background_running)))
                elif not self._drop_pins():
                    youngest = next(reversed(self.batch))
                    self._preempt(self._shares.gives_way_to(youngest) or youngest)
                    ran_out = True
        return ran_out

    def _preempt_background(self) -> None:
        """One for each waiting sequence that lacks a place or blocks, and more if the first of
        those needs them."""

        def lacks_blocks() -> bool:
            return bool(self._kept_out and not self.blocks.can_admit(self._kept_out))

        free_places = self._max_running - len(self.batch) - len(self._loading)
        wanted = len(self.queue) - (0 if lacks_blocks() else free_places)
        while self._background_running and (wanted > 0 or lacks_blocks()):
            self._preempt(next(reversed(self._background_running)))
            wanted -= 1

    def _make_way(self) -> None:
        """Preempt for a sequence that is owed a place. If nobody can give way yet, it stays first
        in line."""
        self._claimant = claimant = self._claimant or self._shares.claimant()
        while claimant and not self._has_room_for(claimant):
            victim = self._shares.gives_way_to(claimant)
            if not victim or not self._shares.has_had_its_turn(victim):
                break
            self._preempt(victim)

    def _has_room_for(self, sequence: Sequence) -> bool:
        if not self._has_a_place or sequence is self._no_room_for:
            return False
        return self.blocks.can_admit(sequence)

    def _catch_up(self, step: StepPlan, behind: list[Sequence], may_admit: bool) -> None:
        """The oldest that cannot end in this step keeps half of it, and gets what others leave."""
        slow = self._overtaking and next((x for x in behind if _left(x) > step.budget + 1), None)
        if not slow:
            for sequence in behind:
                self.batch.advance(step, sequence, owed=1)
            return
        step.budget -= (kept := step.budget - step.budget // 2)
        for sequence in sorted((x for x in behind if x is not slow), key=_left):
            self.batch.advance(step, sequence, owed=1)
        if may_admit:
            self._admit_past(step, slow, _left(slow), [slow])
        step.budget += kept
        self.batch.advance(step, slow, owed=1)

    def _admit_in_order(self, step: StepPlan, queue: Queue, pool_ran_out: bool) -> None:
        while step.budget and self._has_a_place and queue:
            first = self._claimant or (None if pool_ran_out else queue.next())
            if not first or not self._is_free_to_start(first):
                return
            if first is self._no_room_for or not self._start_first(step, first):
                self._pass_blocked(step, first)
                self._no_room_for, self._in_use_then = first, self.blocks.num_in_use
                self._kept_out = first if queue is self.queue else None
                return
            self._no_room_for = None

    def _start_first(self, step: StepPlan, first: Sequence) -> bool:
        if self._start(step, first):
            return True
        return not self.batch and self._drop_pins() and self._start(step, first)

    def _pass_blocked(self, step: StepPlan, blocked: Sequence) -> None:
        if self._overtaking and blocked is not self._claimant:
            tokens = self._tokens_to_compute(blocked)
            if tokens > self.max_step_tokens and self._overtaking.may_pass(blocked):
                self._admit_past(step, blocked, tokens, [])

    def _admit_past(
        self, step: StepPlan, slow: Sequence, tokens: int, ahead: list[Sequence]
    ) -> None:
        """One whose next block another is about to compute does better to wait for that."""
        assert self._overtaking
        for quick in self._overtaking.past(slow, tokens, self.blocks.num_in_use):
            if not (step.budget and self._has_a_place):
                return
            own = self._tokens_to_compute(quick)
            depth = (quick.num_tokens - own) // self.blocks.block_size
            following = quick.block_hashes[depth : depth + 1]
            follows = following and any(
                x.block_hashes[depth : depth + 1] == following for x in ahead + self.batch.part_done
            )
            may_start = own * OVERTAKING_RATIO <= tokens and not follows
            if may_start and self._is_free_to_start(quick) and not self._start(step, quick):
                self._overtaking.note_no_room(quick, self.blocks.num_in_use)

    def _tokens_to_compute(self, sequence: Sequence) -> int:
        depth = (self.tiers or self.blocks).likely_depth(sequence)
        return sequence.num_tokens - depth * self.blocks.block_size

    def _is_free_to_start(self, sequence: Sequence) -> bool:
        must_wait = sequence.num_pending or self.blocks.should_wait(sequence)
        return not must_wait and self.adapters.has_slot_for(sequence)

    def _start(self, step: StepPlan, sequence: Sequence) -> bool:
        """Into the batch, or into a load. False if the pool has no room for it."""
        tiers = self.tiers
        load = tiers and (
            tiers.bringing(sequence) or tiers.plan(sequence, self._speed.tokens_per_s)
        )
        if tiers and load and (load.sequence is not sequence or tiers.begin(load)):
            self._loading[sequence], sequence.peer = load, None
            self._shares.remove(sequence)
        elif (not load or not self.blocks.num_in_use) and self.blocks.admit(sequence):
            self._join(sequence)
            self.batch.advance(step, sequence)
        else:
            return False
        if sequence is self._claimant:
            self._claimant = None
        if self._overtaking:
            self._overtaking.remove(sequence)
        self._queue_of(sequence).start(sequence)
        self._unpin(sequence)
        return True

    def _end_loads(self) -> None:
        if not (tiers := self.tiers):
            return
        next_in_line = []
        for sequence, load in [x for x in self._loading.items() if tiers.is_over(x[1])]:
            del self._loading[sequence]
            self._shares.wait(sequence)
            self._no_room_for = None
            if is_own := load.sequence is sequence:
                tiers.finish(load)
            if is_own and self.adapters.has_slot_for(sequence) and self.blocks.admit(sequence):
                self._join(sequence)
            else:
                next_in_line.append(sequence)
        for sequence in reversed(next_in_line):
            self._queue_of(sequence).put_back(sequence)

    def _join(self, sequence: Sequence) -> None:
        if sequence.precedence.background:
            self._background_running[sequence] = None
            self.adapters.lend(sequence)
        else:
            self._shares.start(sequence)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
        self.batch.add(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.batch.remove(sequence)
        self.blocks.release(sequence)
        if sequence.precedence.background:
            del self._background_running[sequence]
            self.adapters.give_back(sequence)
        else:
            self.num_preemptions += 1
        self._queue_of(sequence).put_back(sequence)
        self._shares.wait(sequence)
        self.blocks.expect(sequence)
        self._no_room_for, self._has_preempted = None, True

    def _unpin(self, sequence: Sequence) -> None:
        if let_go := self._pins.pop(sequence, None):
            let_go()

    def _drop_pins(self) -> bool:
        """Pins give way before a sequence is preempted, or the worker would stand idle."""
        pins, self._pins, self._no_room_for = self._pins, {}, None
        for let_go in reversed(pins.values()):
            let_go()
        return bool(pins)


def _left(sequence: Sequence) -> int:
    return sequence.num_tokens - sequence.num_computed
