"""The models that a router serves, which may come and go, and their adapters and pipelines."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from volery.protos.api.errors import InvalidRequest, NotFound, Unavailable, did_you_mean
from volery.protos.api.request import Adapter, check_adapter_name
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.served_model import ModelPlan, ServedModel
from volery.router.updates.adapters import AdapterStore, NamedAdapter

_RETIRE_POLL_S = 0.5
_BUILT_IN = {"reranker", "embedder", "classifier"}  # pipelines, which are found by their models


class Models:
    """Each has an equal part of the router's bounds, so that a flood of one leaves the others'."""

    def __init__(self, adapters: AdapterStore) -> None:
        self.changed = asyncio.Event()  # whether it is `ready` may have
        self.by_name: dict[str, ServedModel] = {}  # those that are offered, by their aliases too
        self._adapters = adapters
        self._offered: dict[str, ServedModel] = {}
        self._linking: dict[ServedModel, asyncio.Task[None]] = {}
        self._retiring: set[asyncio.Task[None]] = set()
        self._past_moves = 0

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._offered.values()))

    @property
    def ready(self) -> bool:
        return any(x.links or x.plan.scales_to_zero for x in self)

    @property
    def num_moves(self) -> int:
        return self._past_moves + sum(x.num_moves for x in self._linking)

    def open_requests(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for model in self._linking:
            counts[model.name] += model.open.total
        return counts

    def link(self, model: ServedModel) -> None:
        """It finds its workers. Requests reach it once it is offered."""
        model.fleet.on_change = self.changed.set
        self._linking[model] = asyncio.create_task(model.keep_linked())

    def offer(self, model: ServedModel) -> None:
        """In the place of any of its name."""
        if replaced := self._offered.get(model.name):
            self.retire(replaced)
        self._offered[model.name] = model
        self._note_change()

    def retire(self, model: ServedModel) -> None:
        """It gets no more requests, and ends after those that it has."""
        if self._offered.get(model.name) is model:
            del self._offered[model.name]
            self._note_change()
        self._retiring.add(task := asyncio.create_task(self._unlink_when_idle(model)))
        task.add_done_callback(self._retiring.discard)

    async def stop(self) -> None:
        for task in (tasks := [*self._retiring, *self._linking.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def follow_ledger(self) -> None:
        with contextlib.suppress(Unavailable):
            await self._adapters.refresh()
        await asyncio.gather(*(x.keeper.follow_ledger() for x in self))

    def get(self, name: str) -> ServedModel | None:
        return self._offered.get(name)

    def find(self, name: str = "") -> ServedModel:
        """With no name, the first. With an adapter's, its base."""
        if model := self.by_name.get(name) if name else next(iter(self), None):
            return model
        if named := self._named(name):
            return self._offered[named.model]
        names = ", ".join(map(repr, [*self.by_name, *self.adapters()][:20]))
        raise NotFound(f"model: this cluster serves {names}, not {name[:200]!r}")

    def pipelines(self) -> list[tuple[ServedModel, PipelineSpec]]:
        return [(model, spec) for model in self for spec in model.pipelines.values()]

    def holder_of(self, pipeline: str) -> ServedModel | None:
        return next((model for model in self if pipeline in model.pipelines), None)

    def pipeline(self, name: str) -> tuple[ServedModel, PipelineSpec]:
        """Built-in pipelines share their names, and then this is the first."""
        if model := self.holder_of(name):
            return model, model.pipelines[name]
        names = dict.fromkeys(spec.name for _, spec in self.pipelines())
        hint = did_you_mean(name, names) or f"; the cluster has {', '.join(names) or 'none'}"
        raise NotFound(f"pipeline: none is called {name[:100]!r}{hint}")

    def adapters(self) -> dict[str, NamedAdapter]:
        """One that was loaded while serving hides one of the same name in the settings."""
        names = [*(name for model in self for name in model.plan.adapters), *self._adapters.stored]
        return {name: named for name in names if (named := self._named(name))}

    def adapter(self, name: str) -> Adapter | None:
        if not name or name in self.by_name:
            return None
        return named.adapter if (named := self._named(name)) else None

    def names_taken_from(self, plan: ModelPlan) -> set[str]:
        """Those of its names that other models, their adapters and their pipelines have."""
        taken = {name for name, x in self.adapters().items() if x.model != plan.name}
        taken |= {spec.name for model, spec in self.pipelines() if model.name != plan.name}
        taken |= {name for name, model in self.by_name.items() if model.name != plan.name}
        pipelines = {x.name for x in plan.pipelines} - _BUILT_IN
        return {plan.name, *plan.aliases, *plan.adapters, *pipelines} & taken

    def check_pipeline_name(self, name: str) -> None:
        if name in self.by_name.keys() - self._offered.keys():
            raise InvalidRequest("name", f"{name} is a name of the model {self.by_name[name].name}")

    async def load_adapter(self, name: str, source: str, base: str, replace: bool) -> None:
        """A worker of the `base` model judges it first."""
        check_adapter_name("lora_name", name)
        if name in self.by_name or self.holder_of(name):
            raise InvalidRequest("lora_name", f"{name} is the name of a model or a pipeline")
        if (taken := name in self.adapters()) and not replace:
            raise InvalidRequest("lora_name", f"{name} is loaded already; load_inplace replaces it")
        model = self.find(base or name * taken)
        adapter = await model.check_adapter(source)
        await self._adapters.write(name, NamedAdapter(model.name, adapter))

    async def unload_adapter(self, name: str) -> None:
        """Its open requests go on. One of the same name in the settings comes back."""
        if await self._adapters.delete(name):
            return
        if name in self.adapters():
            raise InvalidRequest("lora_name", f"{name} is in the settings; remove it there")
        raise NotFound(f"lora_name: no adapter is called {name[:100]!r}")

    def _named(self, name: str) -> NamedAdapter | None:
        if (stored := self._adapters.stored.get(name)) and stored.model in self._offered:
            return stored
        own = (NamedAdapter(x.name, x.plan.adapters[name]) for x in self if name in x.plan.adapters)
        return next(own, None)

    def _note_change(self) -> None:
        self.by_name = {name: x for x in self for name in (x.name, *x.plan.aliases)}
        for model in self:
            model.take_part_of_bounds(len(self._offered))
        self.changed.set()

    async def _unlink_when_idle(self, model: ServedModel) -> None:
        await asyncio.sleep(_RETIRE_POLL_S)  # a request may have found it, and not yet opened
        while model.open.total:  # noqa: ASYNC110
            await asyncio.sleep(_RETIRE_POLL_S)
        self._past_moves += model.num_moves
        self._linking.pop(model).cancel()
