"""When to stop adding to a batch: a fixed rule, a UCB contextual bandit, and Q-learning.

The learners do not decide afresh at each step. One ADD mixes the batch until that request ends, so
any chance of exploring at every step would make STOP impossible to try. They make *trials*: an
action is held until it has taken effect and half of that batch has ended, and its reward is the
decode throughput meanwhile.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

Context = tuple[int, int, int]  # a State, binned

WASTED = 0.25
_NEARLY_NOTHING = 1e-9


class State(NamedTuple):
    """The homogeneous batch that a STOP would keep, or wait for. Depths are in tokens."""

    batch: int
    lost: int  # the paper's d
    waiting: int  # the paper's w
    kept: int  # the tip after an ADD

    def context(self) -> Context:
        return self.batch.bit_length(), self.lost.bit_length() // 2, self.waiting.bit_length() // 2


class StepFacts(NamedTuple):
    batch: int
    tip: int  # in tokens
    seconds: float
    decoding: bool  # no prefill took part of the time
    ended: int  # requests that have left the batch since the step before


class StopPolicy(Protocol):
    def adds(self, state: State) -> bool: ...

    def observe(self, step: StepFacts) -> None: ...

    def overrule(self) -> None:
        """A request has started without the policy being asked."""


class FixedRule:
    """The authors' rule, whose chunks are 500 tokens."""

    def adds(self, state: State) -> bool:
        d = state.lost // 500
        return d <= 2 or (d <= 3 and state.waiting >= 10) or (d <= 4 and state.batch < 10)

    def observe(self, step: StepFacts) -> None:
        pass

    def overrule(self) -> None:
        pass


@dataclass
class _Trial:
    state: State
    add: bool
    patience: int = 0  # requests that may yet end before it does
    tokens: int = 0
    seconds: float = 0


class _Learner:
    """Each context begins with `prior`'s action, or with ADD."""

    def __init__(self, prior: StopPolicy | None = None) -> None:
        self._prior = prior
        self._trial: _Trial | None = None

    def adds(self, state: State) -> bool:
        if not self._trial:
            favourite = self._prior.adds(state) if self._prior else True
            self._trial = _Trial(state, self._choose(state.context(), favourite))
        return self._trial.add

    def observe(self, step: StepFacts) -> None:
        if not (trial := self._trial):
            return
        trial.patience = trial.patience or 2 * (step.batch + trial.state.batch)
        mixed = step.tip <= trial.state.kept
        if step.decoding and mixed == trial.add and 2 * step.batch > trial.state.batch:
            if not trial.tokens:
                trial.patience = max(step.batch // 2, 1)
            trial.tokens += step.batch
            trial.seconds += step.seconds
        trial.patience -= step.ended
        if trial.patience <= 0:
            self._end(trial)

    def overrule(self) -> None:
        if self._trial and not self._trial.add:
            self._end(self._trial)

    def _end(self, trial: _Trial) -> None:
        self._trial, context = None, trial.state.context()
        if trial.seconds > 0:  # by the batch's size, which varies within a context
            self._learn(context, trial.add, trial.tokens / trial.seconds / trial.state.batch)
        elif not trial.add:  # it kept requests waiting, and never got its batch
            self._learn(context, False, None)

    def _choose(self, context: Context, favourite: bool) -> bool:
        raise NotImplementedError

    def _learn(self, context: Context, add: bool, reward: float | None) -> None:
        """None is a loss: WASTED of the context's usual reward."""
        raise NotImplementedError


@dataclass
class _Estimates:
    """One context's values of STOP and of ADD.

    The counts of trials fade, so an action that has not been tried for long is explored again, and
    its next reward all but replaces its old value. That is how a learner follows a change of costs.
    """

    values: list[float] = field(default_factory=lambda: [0.0, 0.0])
    counts: list[float] = field(default_factory=lambda: [1.0, 1.0])  # the prior's one

    def update(self, add: bool, target: float, least_rate: float) -> None:
        self.counts = [0.98 * count for count in self.counts]
        self.counts[add] += 1
        self.values[add] += (target - self.values[add]) * max(1 / self.counts[add], least_rate)


class Bandit(_Learner):
    """UCB1, on rewards divided by the better action's."""

    EXPLORATION = 0.25
    RATE = 0.3
    UNTRIED = 0.6  # the prior's guess at the action that it does not favour

    def __init__(self, prior: StopPolicy | None = None) -> None:
        super().__init__(prior)
        self._arms: dict[Context, _Estimates] = defaultdict(_Estimates)

    def _choose(self, context: Context, favourite: bool) -> bool:
        arms = self._arms[context]
        if not (best := max(arms.values)):
            return favourite
        if best == _NEARLY_NOTHING:  # STOP was tried first, and wasted
            return True
        log_trials = math.log(sum(arms.counts))
        stop, add = (
            (value / best or self.UNTRIED) + self.EXPLORATION * math.sqrt(log_trials / count)
            for value, count in zip(arms.values, arms.counts, strict=True)
        )
        return add >= stop

    def _learn(self, context: Context, add: bool, reward: float | None) -> None:
        arms = self._arms[context]
        reward = reward or WASTED * max(arms.values) or _NEARLY_NOTHING
        arms.update(add, reward, self.RATE if arms.values[add] else 1)


class QLearning(_Learner):
    """The paper's rate and discount. A reward is the log of its ratio to the context's usual one.

    The paper explores every action at first. With a prior, its final rate serves from the start.
    """

    RATE = 0.1
    DISCOUNT = 0.95
    EXPLORATION = 0.05
    UNFAVOURED = -0.1

    def __init__(self, prior: StopPolicy | None = None, seed: int = 0) -> None:
        super().__init__(prior)
        self._draws = random.Random(seed)
        self._q: dict[Context, _Estimates] = {}
        self._usual: dict[Context, float] = {}
        self._last: tuple[Context, bool, float] | None = None  # waits for the state that follows

    def _choose(self, context: Context, favourite: bool) -> bool:
        if context not in self._q:
            self._q[context] = _Estimates()
            self._q[context].values[not favourite] = self.UNFAVOURED
        if self._last:
            (before, action, reward), self._last = self._last, None
            target = reward + self.DISCOUNT * max(self._q[context].values)
            self._q[before].update(action, target, self.RATE)
        stop, add = self._q[context].values
        return (add >= stop) != (self._draws.random() < self.EXPLORATION)

    def _learn(self, context: Context, add: bool, reward: float | None) -> None:
        if not reward:
            self._last = context, add, math.log(WASTED)
            return
        usual = self._usual.setdefault(context, level := math.log(reward))
        self._usual[context] += self.RATE * (level - usual)
        self._last = context, add, level - usual
