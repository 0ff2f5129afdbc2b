"""Chooses the pipeline for a route, and sends it a list in as many parts as its bounds require.

Any pipeline of the right shape serves a route.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from volery.protos.api.errors import InvalidRequest, NotFound
from volery.protos.pipeline.inputs import Text
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.schema import Template
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.accounts.billing import Batch, Caller
from volery.router.api.http.answers import check_reply_size
from volery.router.api.http.batches import as_batch, charges_json, merged
from volery.router.api.http.errors import Json
from volery.router.api.http.pipelines.bodies import Truncating
from volery.router.core import Router, guess_tokens
from volery.router.models import Models
from volery.router.served_model import ServedModel


class Shape(NamedTuple):
    setting: str  # that adds the built-in pipeline
    singles: tuple[str, ...]  # inputs
    entries: str  # the input that is a list
    outputs: tuple[str, ...]  # with a result for each of those

    def fits(self, spec: PipelineSpec) -> bool:
        if not {*self.singles, self.entries} <= spec.inputs.keys():
            return False
        return bool(spec.types[self.entries].axis) and all(
            self.gives(spec, x) for x in self.outputs
        )

    def gives(self, spec: PipelineSpec, output: str) -> bool:
        ref = spec.outputs.get(output)
        return bool(ref and spec.types[ref].axis == spec.types[self.entries].axis)

    def find(self, models: Models, name: str) -> tuple[ServedModel, PipelineSpec] | None:
        """`name` is a pipeline's, or a model's in it. With none, it is the first that fits."""
        fitting = [(model, spec) for model, spec in models.pipelines() if self.fits(spec)]
        named = [(model, spec) for model, spec in fitting if spec.name == name]
        name = models.by_name[name].name if name in models.by_name else name
        using = [
            (model, spec)
            for model, spec in fitting
            if name in ["", *(x or model.name for x in spec.models())]
        ]
        return next(iter(named or using), None)


@dataclass
class Call:
    """One HTTP request's use of a pipeline."""

    router: Router
    caller: Caller
    size: int  # of the body
    shape: Shape
    model: str
    _options: Json = field(default_factory=dict)
    _keys: dict[str, str] = field(default_factory=dict)  # the body's name for an input

    def __post_init__(self) -> None:
        models, setting = self.router.models, self.shape.setting
        if not (found := self.shape.find(models, self.model)):
            names = ", ".join(x.name for _, x in models.pipelines() if self.shape.fits(x))
            names = names or f"none; serve with --{setting} MODEL"
            raise NotFound(
                f"model: no {setting} is called {self.model[:100]!r}; the cluster has {names}"
            )
        self._holder, self.spec = found

    def set(self, name: str, value: object, key: str = "", required: bool = True) -> None:
        """Gives an input the value of a key of the body, unless that is None."""
        if value is not None and name in self.spec.inputs:
            self._options[name], self._keys[name] = value, key or name
        elif value is not None and required:
            raise InvalidRequest(key or name, f"is not supported by the pipeline {self.spec.name}")

    def set_truncation(self, body: Truncating) -> None:
        """Where a pipeline leaves no choice, a text that does not fit is treated as it says."""
        cuts = body.truncation if body.truncate is None else body.truncate not in (False, "NONE")
        self.set("truncate_to", None if cuts is None else -int(cuts), "truncate", required=False)
        most = body.truncate_prompt_tokens
        self.set("truncate_to", most, "truncate_prompt_tokens", required=(most or 0) > 0)
        named = body.truncation_side or body.truncation_direction or "right"
        side = "left" if body.truncate == "START" else named.lower()
        self.set("truncate_side", side if side == "left" else None, "truncation_side")

    async def run(
        self,
        groups: list[tuple[Json, list[Any]]],
        take: Callable[[int, Mapping[str, Any]], None],
        label: Callable[[int], str],
    ) -> Json:
        """Each group is some single inputs and a list of entries, which are numbered throughout.

        `take` is given each one's number and outputs, and `label` says where it is in the body.
        Returns the reply's common fields.
        """
        parts = await self.router.buffers.offload.run(
            self.size, lambda: [x for group in groups for x in self._parts(*group)]
        )
        starts, tokens = [0, *accumulate(len(x[self.shape.entries]) for x in parts)], 0
        outputs = [name for name in self.spec.outputs if self.shape.gives(self.spec, name)]

        async def run_part(
            number: int, own: Caller
        ) -> AsyncGenerator[tuple[int, PipelineResult], None]:
            start = starts[number]
            try:
                run = self.router.run(self._holder, self.spec, parts[number], own, self.size)
                yield start, await run
            except InvalidRequest as error:
                entry = re.fullmatch(rf"{self.shape.entries}\[(\d+)\]", error.field)
                key = label(start + int(entry[1])) if entry else self._keys.get(error.field)
                if not key and error.field == "prompt":  # the tenant's quota, of all the entries
                    key = label(start).partition("[")[0]
                may_cut = error.is_overflow and "truncate_to" in self.spec.inputs
                hint = ". `truncate: true` cuts a text to fit" * may_cut
                raise InvalidRequest(key or error.field, error.problem + hint) from None

        with Batch(len(parts), pays_at_end=True) as batch:
            if len(parts) > 1:
                guess = partial(guess_tokens, [list(x.values()) for x in parts])
                batch.prompt_tokens = await self.router.buffers.offload.run(self.size, guess)
            async with aclosing(merged(self.router, self.caller, batch, run_part)) as results:
                async for start, result in results:
                    columns = zip(*(result[name] for name in outputs), strict=True)
                    for number, row in enumerate(columns, start):
                        take(number, dict(zip(outputs, row, strict=True)))
                    tokens += result.tokens
                    await asyncio.sleep(0)
            charges = charges_json(await batch.settle())
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"model": self.model or self.spec.name, "usage": usage} | charges

    def _parts(self, singles: Json, entries: list[Any]) -> Iterator[Json]:
        """The router does not tokenise these, so it goes by the most tokens that each may have."""
        spec, singles = self.spec, singles | self._options
        limited = [x for x in spec.nodes.values() if isinstance(x, Template) and x.max_total_tokens]
        declared = (y for x in spec.inputs.values() for y in (x.default, *x.choices.values()))
        shared = sum(_most_tokens(x) for x in (*declared, *singles.values()) if isinstance(x, str))
        fixed = [shared + sum(map(_most_tokens, node.text)) for node in limited]
        part: list[Any] = []
        used = 0.0  # the share of the tightest bound
        for entry in entries:
            share = max(
                (
                    min(extra + _most_tokens(entry), node.max_tokens) / (node.max_total_tokens or 1)
                    for node, extra in zip(limited, fixed, strict=True)
                ),
                default=0,
            )
            if part and (used + share > 1 or len(part) == spec.types[self.shape.entries].bound):
                yield singles | {self.shape.entries: part}
                part, used = [], 0
            part.append(entry)
            used += share
        yield singles | {self.shape.entries: part}


class Written:
    """A reply's entries, each serialised as it comes."""

    def __init__(self, count: int) -> None:
        self.entries, self._size = [b""] * count, 0

    def put(self, number: int, value: object) -> None:
        self.entries[number] = orjson.dumps(value)
        self._size += len(self.entries[number])
        check_reply_size(self._size)


def as_inputs(key: str, given: str | list[Any]) -> list[Any]:
    if not all(inputs := as_batch(key, given)):
        raise InvalidRequest(key, "is empty, or has an empty entry")
    return inputs


def _most_tokens(text: Text) -> int:
    return 2 + len(text.encode() if isinstance(text, str) else text)  # with BOS and EOS
