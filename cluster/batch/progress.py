"""A run's counts, and how they are shown: a bar on a terminal, and plain lines elsewhere."""

import asyncio
import sys
import time
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from volery.cluster.batch.results import Reply

LINE_PERIOD_S = 10.0
_BAR_PERIOD_S = 0.2


@dataclass
class Tally:
    """The first four count earlier runs too. The rest are of this run."""

    rows: int
    succeeded: int = 0
    failed: int = 0
    resumed: int = 0  # that had results at the start
    retries: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0  # from the first row sent

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    def add(self, reply: Reply) -> None:
        self.failed += bool(reply.fault)
        self.succeeded += not reply.fault
        if isinstance(reply.body, dict) and (usage := reply.body.get("usage")):
            prompt = "input" if "input_tokens" in usage else "prompt"
            apart = usage.get("cache_read_input_tokens", 0)  # /v1/messages' input leaves them out
            self.prompt_tokens += apart
            self.cached_tokens += apart
            self.prompt_tokens += usage.get(f"{prompt}_tokens", usage.get("total_tokens", 0))
            self.cached_tokens += (usage.get(f"{prompt}_tokens_details") or {}).get(
                "cached_tokens", 0
            )
            self.output_tokens += usage.get("completion_tokens") or usage.get("output_tokens", 0)

    def counts(self) -> str:
        return f"{self.done:,} of {self.rows:,} rows, {self.failed:,} failed"

    def summary(self) -> str:
        earlier = f", {self.resumed:,} from earlier runs" * bool(self.resumed)
        if not self.prompt_tokens:
            return self.counts() + earlier
        return (
            f"{self.counts()}{earlier}; {self.prompt_tokens:,} prompt tokens "
            f"({self.cached_tokens / self.prompt_tokens:.0%} cached) and "
            f"{self.output_tokens:,} output tokens in {self.seconds:,.1f} s"
        )


class Display:
    """On standard error."""

    def __init__(self, tally: Tally) -> None:
        self._tally, self._cause, self._cause_until = tally, "", 0.0

    def note_retry(self, cause: str) -> None:
        self._tally.retries += 1
        self._cause = cause if cause.isprintable() else repr(cause)
        self._cause_until = time.monotonic() + LINE_PERIOD_S

    async def run(self) -> None:
        """Until it is cancelled."""
        if not (console := Console(stderr=True)).is_interactive:
            while True:
                print(self._text(), file=sys.stderr, flush=True)
                await asyncio.sleep(LINE_PERIOD_S)
        columns = (
            BarColumn(20),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=self._tally.rows, completed=self._tally.done)
            while True:
                bar.update(task, completed=self._tally.done, description=self._text(), refresh=True)
                await asyncio.sleep(_BAR_PERIOD_S)

    def _text(self) -> str:
        retrying = f"; retrying: {self._cause}" * (time.monotonic() < self._cause_until)
        return self._tally.counts() + retrying
