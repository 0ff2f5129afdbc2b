"""What all request bodies share. Null means the default, and open_keys.py judges a key that a body
does not have.

Only types are checked in a body. Ranges are checked where gRPC's are.
"""

from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from volery.router.api.http.errors import as_invalid
from volery.router.api.http.open_keys import Unsupported, objection

MAX_BATCH = 2048  # prompts, documents or inputs in one request
_MOST_KEYS = 256

# An error for each entry of a long list would hold the router up for seconds.
T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        if len(given) > _MOST_KEYS:
            raise ValueError(f"has over {_MOST_KEYS} keys")
        given, (keys, known) = {k: x for k, x in given.items() if x is not None}, _keys_of(cls)
        for key in sorted(given.keys() - keys):
            if problem := objection(key, given[key], known, cls.unsupported):
                raise PydanticCustomError("unknown_key", problem, {"key": key})
        return given

    @classmethod
    def validated(cls, given: object) -> Self:
        """Raises InvalidRequest."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise as_invalid(error) from None


@cache
def _keys_of(model: type[Body]) -> tuple[frozenset[str], frozenset[str]]:
    """Those that it takes, and all that it has heard of."""
    keys = frozenset(field.alias or name for name, field in model.model_fields.items())
    return keys, keys.union(model.unsupported)


class Bidding(Body):
    bid: float | None = Field(None, description="In credits. Or the header X-Volery-Bid")
    value: float | None = Field(None, description="A paced bid. Or the header X-Volery-Value")
    priority: int = Field(
        0,
        ge=-(2**31),
        lt=2**31,
        description="Below 0, a bid of so many thousandths. Above 0, it yields to other requests",
    )


class Billed(Bidding):
    model: str = ""
