"""The ledger's rows, as plain values. Times are Unix seconds. Amounts are micro-credits, but
tokens' costs are pico-credits."""

import hashlib
import math
import operator
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.money import MOST_MICRO

IN_MEMORY = ":memory:"  # a ledger that is no file
_KEY_ID_CHARACTERS = 11
_LONGEST_PERIOD_S = 36_525 * 86_400


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What an operator sets. 0 is none."""

    budget: int = 0  # the balance is topped up to this at the start of each period
    period_s: int = 0
    default_bid: int = 0
    max_running: int = 0
    tokens_per_minute: int = 0
    isolated: bool = False
    quota: int = 0  # tokens in each period
    requests_per_minute: int = 0

    @property
    def renews(self) -> bool:
        return bool(self.budget or self.quota)

    def check(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= MOST_MICRO:
                raise InvalidRequest(name, f"must be from 0 to {MOST_MICRO}")
        if self.period_s > _LONGEST_PERIOD_S:
            raise InvalidRequest("period_s", "must be at most 100 years")
        if self.renews and not self.period_s:
            what = "budget" if self.budget else "quota"
            raise InvalidRequest("period_s", f"a {what} needs its period")


class Key(NamedTuple):
    id: str  # its first characters, by which it is listed and revoked
    digest: str
    revoked: bool = False


class Tenant(NamedTuple):
    name: str
    terms: Terms
    balance: int = 0
    period_start: float = 0
    keys: tuple[Key, ...] = ()
    used_tokens: int = 0  # of its quota, since `period_start`
    unpaid: int = 0  # tokens' cost that is under a micro-credit, or that the balance did not cover

    @property
    def period_end(self) -> float:
        return self.period_start + self.terms.period_s


class Debit(NamedTuple):
    tenant: str
    amount: int
    attempt: str  # the router's id for the request
    once: str | None  # equal for a request and its retries
    model: str
    label: str
    resumes: bool = False
    age_s: float = 0  # of the request


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(operator.add, self, other))


class UsageKey(NamedTuple):
    tenant: str
    day: str
    model: str
    pipeline: str = ""


class Bill(NamedTuple):
    """What the tokens of one attempt at a request cost."""

    key: UsageKey
    prompt_cost: int
    output_cost: int
    once: str | None = None  # as a Debit's
    began: float = 0
    ended: float = 0
    resumes: bool = False
    resumed_cost: int = 0

    @property
    def cost(self) -> int:
        return self.prompt_cost + self.output_cost + self.resumed_cost


class Entry(NamedTuple):
    id: int
    at: float
    kind: str  # credit, renewal, charge, refund or tokens
    amount: int  # what it adds to the balance
    model: str
    label: str  # the request's, or the operator's note


class EntrySum(NamedTuple):
    kind: str
    model: str
    amount: int
    first_id: int
    last_id: int


def day_of(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).date().isoformat()


def midnight_before(seconds: float) -> float:
    return seconds // 86_400 * 86_400 if math.isfinite(seconds) else seconds


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", name, re.ASCII):
        raise InvalidRequest(
            "name", "must be 1 to 64 letters, digits and _ . @ -, and begin with a letter or digit"
        )


def new_key() -> tuple[str, Key]:
    """The secret, and what is stored of it."""
    secret = f"vk-{secrets.token_hex(28)}"
    return secret, Key(secret[:_KEY_ID_CHARACTERS], key_digest(secret))


def key_of(authorization: str) -> str:
    """From the value of an Authorization header."""
    scheme, _, key = authorization.partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def key_digest(secret: str) -> str:
    """Keys are long and random, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
