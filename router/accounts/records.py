"""The ledger's rows, as plain values. Amounts are micro-credits, and times are Unix seconds."""

import hashlib
import re
import secrets
from dataclasses import dataclass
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

    def check(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= MOST_MICRO:
                raise InvalidRequest(name, f"must be from 0 to {MOST_MICRO}")
        if self.period_s > _LONGEST_PERIOD_S:
            raise InvalidRequest("period_s", "must be at most 100 years")
        if self.budget and not self.period_s:
            raise InvalidRequest("period_s", "a budget needs its period")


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


UsageKey = tuple[str, str, str]  # tenant, model, and the day in UTC


class Entry(NamedTuple):
    id: int
    at: float
    kind: str  # credit, renewal, charge or refund
    amount: int  # what it adds to the balance
    model: str
    label: str  # the request's, or the operator's note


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
