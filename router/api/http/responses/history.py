"""One tenant's stored responses, as one request sees them.

A response is three records: itself, as its client got it; its output, with no logprobs; and the
whole conversation that it answered. So it depends on no earlier response, which may be gone.
"""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import orjson

from volery.protos.api.errors import InvalidRequest
from volery.router.api.http.errors import Json, NotStored
from volery.router.api.http.responses.bodies import Item, Items, Message, Reference, ResponsesBody
from volery.router.core import Router
from volery.router.limits.sizes import MAX_REQUEST_BYTES, NodeCount

MAX_REFERRED_RESPONSES = 1024
ID_PREFIX = "resp_"
_ID = re.compile(f"{ID_PREFIX}[0-9a-f]{{24}}")
_ITEM_ID = re.compile("[a-z]+_([0-9a-f]{24})_([0-9]{1,6})")
_INPUT, _OUTPUT = "/input", "/output"


def item_id(prefix: str, response_id: str, number: int) -> str:
    """It says where the item is stored."""
    return f"{prefix}_{response_id.removeprefix(ID_PREFIX)}_{number}"


class _Record(NamedTuple):
    items: list[Item]
    size: int


class History:
    def __init__(self, router: Router, tenant: str, lifetime: ExitStack) -> None:
        """What it reads counts against the router's memory until `lifetime` closes."""
        self._router, self.tenant, self._lifetime = router, tenant, lifetime
        self.size = 0  # of what it has added to the request

    @property
    def can_store(self) -> bool:
        return bool(self._router.responses.tenant_bytes) and not self._router.bank.away

    async def conversation(self, body: ResponsesBody) -> list[Item]:
        """The previous response's, its output, and then the body's own input."""
        items: list[Item] = []
        if previous := body.previous_response_id:
            for record in (_INPUT, _OUTPUT):
                items += (await self._record(previous, "previous_response_id", record)).items
        if isinstance(body.input, str):
            return [*items, Message(type="message", role="user", content=body.input)]
        outputs: dict[str, _Record] = {}
        for item in body.input:
            items.append(
                await self._referred(item, outputs) if isinstance(item, Reference) else item
            )
        return items

    async def store(
        self, response_id: str, items: Sequence[Item], output: list[Json], reply: bytes, size: int
    ) -> bool:
        """Returns whether it is kept. `size` is about that of the items and the output."""

        def serialised() -> dict[str, bytes]:
            conversation = orjson.dumps([x.model_dump(by_alias=True) for x in items])
            return {_INPUT: conversation, _OUTPUT: orjson.dumps(output), "": reply}

        parts = await self._router.buffers.offload.run(size, serialised)
        records = {response_id + record: content for record, content in parts.items()}
        fits = sum(map(len, records.values())) <= MAX_REQUEST_BYTES
        return fits and await self._router.responses.put(self.tenant, records)

    async def read(self, response_id: str, field: str, record: str = "") -> bytes:
        is_ours = _ID.fullmatch(response_id)
        found = is_ours and await self._router.responses.get(self.tenant, response_id + record)
        if not found:
            raise NotStored(field, response_id)
        return found

    async def delete(self, response_id: str) -> None:
        records = [response_id + record for record in ("", _INPUT, _OUTPUT)]
        is_ours = _ID.fullmatch(response_id)
        if not (is_ours and await self._router.responses.delete(self.tenant, records)):
            raise NotStored("id", response_id)

    async def _referred(self, reference: Reference, outputs: dict[str, _Record]) -> Item:
        if not (place := _ITEM_ID.fullmatch(reference.id)):
            raise NotStored("input", reference.id)
        response_id, number = ID_PREFIX + place[1], int(place[2])
        if output := outputs.get(response_id):
            self._count(output.size, "input")  # each reference copies its text into the prompt
        elif len(outputs) == MAX_REFERRED_RESPONSES:
            raise InvalidRequest("input", f"refers to over {len(outputs):,} responses")
        else:
            output = outputs[response_id] = await self._record(response_id, "input", _OUTPUT)
        if number >= len(output.items):
            raise NotStored("input", reference.id)
        return output.items[number]

    async def _record(self, response_id: str, field: str, record: str) -> _Record:
        text = await self.read(response_id, field, record)
        self._count(len(text), field)

        def parse(nodes: NodeCount) -> _Record:
            return _Record(Items.validated({"items": nodes.parse_json(text)}).items, len(text))

        return await self._router.buffers.parse(
            len(text), lambda nodes: nodes.add_json(text), parse, self.tenant, self._lifetime
        )

    def _count(self, size: int, field: str) -> None:
        self.size += size
        if self.size > MAX_REQUEST_BYTES:
            raise InvalidRequest(field, f"refers to over {MAX_REQUEST_BYTES >> 20} MiB")
