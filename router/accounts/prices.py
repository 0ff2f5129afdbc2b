"""What tokens cost. A price is in micro-credits for a million tokens: pico-credits for one."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from volery.protos.api.errors import InvalidRequest, NotFound
from volery.protos.api.money import MOST_MICRO, as_credits
from volery.router.accounts.records import Usage
from volery.router.accounts.schema import prices

MAX_NAME_CHARACTERS = 512


class Price(NamedTuple):
    prompt: int = 0
    cached: int | None = None  # None is the same as `prompt`
    output: int = 0

    def costs(self, used: Usage, resumed_tokens: int = 0) -> tuple[int, int, int]:
        """Of the prompt, the output and the resumed tokens. Those may be an earlier attempt's
        output or any text that the client likes, so they have the higher of the two prices."""
        prompt_tokens = used.prompt_tokens - resumed_tokens
        hits = 0 if self.cached is None else min(used.cached_tokens, prompt_tokens)
        prompt = (prompt_tokens - hits) * self.prompt + hits * (self.cached or 0)
        return (
            prompt,
            used.output_tokens * self.output,
            resumed_tokens * max(self.prompt, self.output),
        )


FREE = Price()
PriceList = Mapping[tuple[str, str], Price]  # by model and pipeline, of which one may be empty


def find_price(listed: PriceList, model: str, base: str, pipeline: str) -> Price:
    """`model` is the name that was asked for, which may be that of an adapter of `base`."""
    for key in ((model, pipeline), ("", pipeline), (model, ""), (base, "")):
        if key in listed:
            return listed[key]
    return FREE


def read_prices(db: Connection) -> PriceList:
    rows = db.execute(prices.select())
    return {(x.model, x.pipeline): Price(x.prompt, x.cached, x.output) for x in rows}


def set_price(db: Connection, model: str, pipeline: str, amounts: Mapping[str, int]) -> None:
    key = _key(model, pipeline)
    if not amounts:
        raise InvalidRequest("price", "give an amount for prompt, cached or output tokens")
    for name, amount in amounts.items():
        if not 0 <= amount <= MOST_MICRO:
            raise InvalidRequest(name, f"must be from 0 to {as_credits(MOST_MICRO):,.0f} credits")
    if not db.execute(prices.update().filter_by(**key).values(dict(amounts))).rowcount:
        db.execute(prices.insert().values(key | Price(**amounts)._asdict()))


def remove_price(db: Connection, model: str, pipeline: str) -> None:
    if not db.execute(prices.delete().filter_by(**_key(model, pipeline))).rowcount:
        raise NotFound(f"{'pipeline' if pipeline else 'model'}: it has no price of its own")


def _key(model: str, pipeline: str) -> dict[str, str]:
    if not (model or pipeline):
        raise InvalidRequest("model", "name a model, a pipeline or both")
    key = {"model": model, "pipeline": pipeline}
    for field, name in key.items():
        if len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
            raise InvalidRequest(field, f"must be up to {MAX_NAME_CHARACTERS} printable characters")
    return key
