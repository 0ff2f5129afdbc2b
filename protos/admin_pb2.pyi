from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Terms(_message.Message):
    __slots__ = ("budget", "period_s", "default_bid", "max_running", "tokens_per_minute", "isolated", "quota", "requests_per_minute")
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    PERIOD_S_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_BID_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    budget: int
    period_s: int
    default_bid: int
    max_running: int
    tokens_per_minute: int
    isolated: bool
    quota: int
    requests_per_minute: int
    def __init__(self, budget: _Optional[int] = ..., period_s: _Optional[int] = ..., default_bid: _Optional[int] = ..., max_running: _Optional[int] = ..., tokens_per_minute: _Optional[int] = ..., isolated: _Optional[bool] = ..., quota: _Optional[int] = ..., requests_per_minute: _Optional[int] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "terms", "balance", "period_end", "keys", "new_key", "used_tokens", "unpaid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    BALANCE_FIELD_NUMBER: _ClassVar[int]
    PERIOD_END_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    NEW_KEY_FIELD_NUMBER: _ClassVar[int]
    USED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNPAID_FIELD_NUMBER: _ClassVar[int]
    name: str
    terms: Terms
    balance: int
    period_end: float
    keys: _containers.RepeatedCompositeFieldContainer[ApiKey]
    new_key: str
    used_tokens: int
    unpaid: str
    def __init__(self, name: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., balance: _Optional[int] = ..., period_end: _Optional[float] = ..., keys: _Optional[_Iterable[_Union[ApiKey, _Mapping]]] = ..., new_key: _Optional[str] = ..., used_tokens: _Optional[int] = ..., unpaid: _Optional[str] = ...) -> None: ...

class ApiKey(_message.Message):
    __slots__ = ("id", "revoked")
    ID_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    id: str
    revoked: bool
    def __init__(self, id: _Optional[str] = ..., revoked: _Optional[bool] = ...) -> None: ...

class AddTenantRequest(_message.Message):
    __slots__ = ("name", "terms", "balance")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    BALANCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    terms: Terms
    balance: int
    def __init__(self, name: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., balance: _Optional[int] = ...) -> None: ...

class SetTermsRequest(_message.Message):
    __slots__ = ("name", "terms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    terms: Terms
    def __init__(self, name: _Optional[str] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ...) -> None: ...

class AddKeyRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RevokeRequest(_message.Message):
    __slots__ = ("name", "key_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    key_id: str
    def __init__(self, name: _Optional[str] = ..., key_id: _Optional[str] = ...) -> None: ...

class CreditRequest(_message.Message):
    __slots__ = ("name", "amount", "note")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    name: str
    amount: int
    note: str
    def __init__(self, name: _Optional[str] = ..., amount: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class ListTenantsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatementRequest(_message.Message):
    __slots__ = ("name", "since", "until")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    name: str
    since: float
    until: float
    def __init__(self, name: _Optional[str] = ..., since: _Optional[float] = ..., until: _Optional[float] = ...) -> None: ...

class StatementPage(_message.Message):
    __slots__ = ("entries", "usage", "tenant", "summary", "totals")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[LedgerEntry]
    usage: _containers.RepeatedCompositeFieldContainer[DayUsage]
    tenant: Tenant
    summary: _containers.RepeatedCompositeFieldContainer[SummaryLine]
    totals: Totals
    def __init__(self, entries: _Optional[_Iterable[_Union[LedgerEntry, _Mapping]]] = ..., usage: _Optional[_Iterable[_Union[DayUsage, _Mapping]]] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., summary: _Optional[_Iterable[_Union[SummaryLine, _Mapping]]] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ...) -> None: ...

class SummaryLine(_message.Message):
    __slots__ = ("item", "model", "pipeline", "requests", "prompt_tokens", "cached_tokens", "output_tokens", "cost")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    item: str
    model: str
    pipeline: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: str
    def __init__(self, item: _Optional[str] = ..., model: _Optional[str] = ..., pipeline: _Optional[str] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., cost: _Optional[str] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "cost", "opening_balance", "credited", "paid_for_tokens", "paid_in_auctions", "closing_balance")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    OPENING_BALANCE_FIELD_NUMBER: _ClassVar[int]
    CREDITED_FIELD_NUMBER: _ClassVar[int]
    PAID_FOR_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAID_IN_AUCTIONS_FIELD_NUMBER: _ClassVar[int]
    CLOSING_BALANCE_FIELD_NUMBER: _ClassVar[int]
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    cost: str
    opening_balance: int
    credited: int
    paid_for_tokens: int
    paid_in_auctions: int
    closing_balance: int
    def __init__(self, requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., cost: _Optional[str] = ..., opening_balance: _Optional[int] = ..., credited: _Optional[int] = ..., paid_for_tokens: _Optional[int] = ..., paid_in_auctions: _Optional[int] = ..., closing_balance: _Optional[int] = ...) -> None: ...

class LedgerEntry(_message.Message):
    __slots__ = ("id", "at", "kind", "amount", "model", "label")
    ID_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    id: int
    at: float
    kind: str
    amount: int
    model: str
    label: str
    def __init__(self, id: _Optional[int] = ..., at: _Optional[float] = ..., kind: _Optional[str] = ..., amount: _Optional[int] = ..., model: _Optional[str] = ..., label: _Optional[str] = ...) -> None: ...

class DayUsage(_message.Message):
    __slots__ = ("day", "model", "requests", "prompt_tokens", "cached_tokens", "output_tokens", "pipeline", "cost")
    DAY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    day: str
    model: str
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    pipeline: str
    cost: str
    def __init__(self, day: _Optional[str] = ..., model: _Optional[str] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., output_tokens: _Optional[int] = ..., pipeline: _Optional[str] = ..., cost: _Optional[str] = ...) -> None: ...

class Price(_message.Message):
    __slots__ = ("model", "pipeline", "prompt", "cached", "output")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    model: str
    pipeline: str
    prompt: int
    cached: int
    output: int
    def __init__(self, model: _Optional[str] = ..., pipeline: _Optional[str] = ..., prompt: _Optional[int] = ..., cached: _Optional[int] = ..., output: _Optional[int] = ...) -> None: ...

class Prices(_message.Message):
    __slots__ = ("prices",)
    PRICES_FIELD_NUMBER: _ClassVar[int]
    prices: _containers.RepeatedCompositeFieldContainer[Price]
    def __init__(self, prices: _Optional[_Iterable[_Union[Price, _Mapping]]] = ...) -> None: ...

class SetPriceRequest(_message.Message):
    __slots__ = ("price", "force")
    PRICE_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    price: Price
    force: bool
    def __init__(self, price: _Optional[_Union[Price, _Mapping]] = ..., force: _Optional[bool] = ...) -> None: ...

class RemovePriceRequest(_message.Message):
    __slots__ = ("model", "pipeline")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    model: str
    pipeline: str
    def __init__(self, model: _Optional[str] = ..., pipeline: _Optional[str] = ...) -> None: ...

class ListPricesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
