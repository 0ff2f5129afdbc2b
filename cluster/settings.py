"""A cluster's settings: one definition for the flags and for the YAML file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from volery.common.options import Options, setting
from volery.common.userfiles import blaming
from volery.protos.api.errors import InvalidRequest, SetupError, did_you_mean
from volery.protos.api.request import check_adapter_name
from volery.router.options import ApiOptions, RouterOptions
from volery.workers.options import CompileMode, EngineOptions

P = TypeVar("P", bound=Options)
RerankPrompt = Literal["auto", "template", "qwen3", "pair", "question"]

TLS_FILES = "tls_cert", "tls_key", "tls_client_ca"
MAX_MODELS = MAX_ROUTERS = MAX_SERVED_NAMES = 64

# An entry of `models` takes every setting that it leaves out from the top, but for these.
_OF_ONE_MODEL = {
    *("model", "revision", "chat_template", "served_model_name", "task", "lora"),
    *("reranker", "embedder", "classifier", "pipelines", "pipelines_only"),
}
# And it cannot have these.
_OF_THE_CLUSTER = {
    *(x.name for x in fields(ApiOptions)),
    *("models", "routers", "join", "name", "ledger", "require_keys", "allow_no_keys"),
    *("api_key_digests", "response_store_mb"),
    *("log_requests", "ray_address", "router_label", "dashboard", "dashboard_port", "metrics_port"),
}


@dataclass(frozen=True, kw_only=True)
class Settings(ApiOptions, RouterOptions, EngineOptions):
    model: str = setting("", "a Hugging Face hub name, or a folder")
    models: tuple[dict[str, Any], ...] = setting((), "further models, each with its own workers")
    revision: str | None = setting(
        None, "MODEL's branch, tag or commit on the hub; any hub name may also be NAME@REVISION"
    )
    chat_template: str | None = setting(None, "a Jinja file, in place of MODEL's own template")
    served_model_name: str | tuple[str, ...] | None = setting(
        None, "the names that clients use; metrics and bills have the first (default: MODEL)"
    )
    task: Literal["auto", "generate", "rerank", "embed", "classify", "pooling"] = setting(
        "auto", "what MODEL is for; auto goes by its files, and so does pooling but never generates"
    )
    reranker: str | None = setting(None, "a further model, or MODEL itself, for /v1/rerank")
    rerank_prompt: RerankPrompt = setting(
        "auto", "how the reranker is given a query and a document; auto goes by its files"
    )
    embedder: str | None = setting(None, "a further model, or MODEL itself, for /v1/embeddings")
    classifier: str | None = setting(None, "a further model, or MODEL itself, for /classify")
    lora: tuple[str, ...] = setting(
        (), "a LoRA adapter of MODEL, as requests name it; may be repeated"
    )
    pipelines: tuple[str, ...] = setting((), "a pipeline file for every worker; may be repeated")
    pipelines_only: bool = setting(False, "hold no KV pool, and do not generate")
    compile: CompileMode = setting(
        "background", "build pipelines' graphs while they serve, before they do, or never"
    )
    workers: int | None = setting(None, "number of workers (default: fill the GPUs; 1 on a CPU)")
    max_workers: int | None = setting(
        None, "scale between `workers`, which may be 0, and this many"
    )
    target_requests: int = setting(64, "autoscaling: open requests for each worker")
    target_kv_use: float = setting(0.8, "autoscaling: share of each KV pool in use")
    scale_up_s: float = setting(10.0, "how long more workers must be needed before they start")
    scale_down_s: float = setting(300.0, "how long fewer must suffice before some are drained")
    surge_percent: int = setting(0, "spare workers that a redeployment starts before any stops")
    tensor_parallel: int = setting(1, "devices that each worker's model is split over")
    gpus_per_worker: float = setting(1.0, "a fraction puts several workers on one GPU")
    cpus_per_worker: int | None = setting(
        None, "threads of each worker (default: an equal share of the cores; 1 with a GPU)"
    )
    ledger: str | None = setting(
        None, "a SQLite file, a postgresql:// URL or :memory: (default: NAME.db in VOLERY_HOME)"
    )
    allow_no_keys: bool = setting(False, "listen beyond loopback although there are no tenants")
    stall_limit_s: float = setting(120.0, "a worker whose step takes so long is replaced")
    ray_address: str | None = setting(None, "join this Ray cluster instead of starting one")
    join: str | None = setting(None, "add the models to that Ray's Volery cluster of this name")
    routers: int = setting(1, "routers, all active behind the same two ports")
    router_label: str | None = setting(None, "KEY=VALUE: the routers' nodes have this Ray label")
    dashboard: bool = setting(True, "give a private Ray its dashboard and its metrics")
    dashboard_port: int | None = setting(
        None, "of that dashboard (default: 8265, or the next free)"
    )
    metrics_port: int | None = setting(None, "of those metrics (default: a free port)")
    name: str = setting("volery", "name of the Serve application")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.model or self.models):
            raise SetupError("no model is named: give MODEL, or `model` in the config file")
        if not self.model and (stray := [x for x in _OF_ONE_MODEL if self._is_given(x)]):
            raise SetupError(f"{min(stray)} is of one model: put it in that entry of `models`")
        if len(self.models) + bool(self.model) > MAX_MODELS:
            raise SetupError(f"models has over {MAX_MODELS} entries")
        self._require("routers", 1 <= self.routers <= MAX_ROUTERS, f"from 1 to {MAX_ROUTERS}")
        self._require("join", self.join != self.name, "another application's `name`")
        if self.join and self.api_key_digests:
            raise SetupError(f"join starts no router: give --api-key to {self.join} itself")
        names = self.served_names
        apart = len(set(names)) == len(names) <= MAX_SERVED_NAMES and (all(names) or not names[1:])
        self._require("served_model_name", apart, f"up to {MAX_SERVED_NAMES} different names")
        self._check_adapters()
        if self.pipelines_only and not (self.pipelines or self.roles):
            raise SetupError("pipelines_only needs a pipeline: give --pipeline FILE")
        if self.revision is not None:
            plain = re.fullmatch(r"\w[\w.+/-]{0,254}", self.revision) and ".." not in self.revision
            self._require("revision", bool(plain), "the name of a branch, a tag or a commit")
        self._at_least(workers=0 if self.max_workers else 1, cpus_per_worker=1, stall_limit_s=1)
        self._fraction("gpus_per_worker")
        self._require("name", bool(self.name), "a name")
        self._at_least(max_workers=self.workers or 1, target_requests=1, tensor_parallel=1)
        self._at_least(scale_up_s=0, scale_down_s=0)
        self._fraction("target_kv_use")
        self._require("surge_percent", 0 <= self.surge_percent <= 100, "from 0 to 100")
        self._require("router_label", "=" in (self.router_label or "k=")[1:], "KEY=VALUE")
        for name in ("dashboard_port", "metrics_port"):
            self._require(name, 0 <= (getattr(self, name) or 0) < 65536, "from 0 to 65535")
            if getattr(self, name) is not None and (self.ray_address or not self.dashboard):
                raise SetupError(f"{name} is for a private Ray with its dashboard")
        self.check_ranks(self.tensor_parallel)
        if self.tensor_parallel > 1:
            self._require("gpus_per_worker", self.gpus_per_worker == 1, "1 with tensor_parallel")
            if self.pipelines or self.roles:
                raise SetupError(
                    "pipelines, rerankers and embedding models are not split over devices: "
                    "serve them from a cluster with no tensor_parallel"
                )

    def _is_given(self, name: str) -> bool:
        return getattr(self, name) != getattr(Settings, name)

    def _check_adapters(self) -> None:
        self._require("lora", all(x.partition("=")[2] for x in self.lora), "NAME=PATH")
        self._require("lora", len(self.adapters) == len(self.lora), "of different names")
        for name in self.adapters:
            try:
                check_adapter_name(f"lora {name[:100]!r}", name)
            except InvalidRequest as error:
                raise SetupError(str(error)) from None
        if self.lora and (self.max_loras == 0 or self.pipelines_only):
            raise SetupError("lora needs max_loras above 0, and a model that generates")
        if (self.lora or self.max_loras) and self.tensor_parallel > 1:
            raise SetupError("adapters are not split over devices: lora needs no tensor_parallel")

    @property
    def adapters(self) -> dict[str, str]:
        """Each one's folder or hub name."""
        return {name: source for name, _, source in (x.partition("=") for x in self.lora)}

    @property
    def served_names(self) -> tuple[str, ...]:
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    @property
    def served_name(self) -> str:
        return self.served_names[0]

    def by_model(self) -> list["Settings"]:
        """Those of a cluster of each model alone. `model` comes first."""
        found = [replace(self, models=())] if self.model else []
        shared = {
            name: x for name, x in vars(self).items() if name not in {*_OF_ONE_MODEL, "models"}
        }
        for number, entry in enumerate(self.models):
            with blaming(f"models[{number}]: "):
                own = by_name(entry)
                if stray := own.keys() & _OF_THE_CLUSTER:
                    raise SetupError(f"{min(stray)} is of the whole cluster: put it at the top")
                settings = parse_settings(shared | own)
                taken = {name for x in found for name in x.served_names}
                if twice := taken.intersection(settings.served_names):
                    raise SetupError(f"{min(twice)} is served twice; give one a served_model_name")
                found.append(settings)
        return found

    @property
    def roles(self) -> dict[str, str]:
        """The model of each built-in pipeline that is asked for."""
        names = {x: getattr(self, x) for x in ("reranker", "embedder", "classifier")}
        return {role: name for role, name in names.items() if name}

    def flag_of(self, model: str) -> str:
        """How a message about a further model starts. One about MODEL needs no introduction."""
        roles = (role for role, name in self.roles.items() if name == model != self.model)
        return next((f"--{role} {model}: " for role in roles), "")

    def part(self, kind: type[P]) -> P:
        """The engine's settings, the router's or its APIs'."""
        return kind(**{f.name: getattr(self, f.name) for f in fields(kind)})


def parse_settings(values: Mapping[Any, Any]) -> Settings:
    """Check keys, types and ranges. A key may be spelt with dashes, and null means its default."""
    given = {name: as_listed(name, x) for name, x in by_name(values).items() if x is not None}
    try:
        settings = _VALIDATOR.validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}"
        ) from None
    settings.by_model()
    return settings


_VALIDATOR = TypeAdapter(Settings)


def by_name(values: Mapping[Any, Any], aliases: Sequence[str] = ()) -> dict[str, Any]:
    """With underscores for dashes. Each key must be a setting, or one of the `aliases`."""
    names = [*(field.name for field in fields(Settings)), *aliases]
    spellings: dict[str, object] = {}
    for key in values:
        if (name := str(key).replace("-", "_")) not in names:
            hint = f"{did_you_mean(name, names) or '.'} For vLLM's keys, see docs/from-vllm.md"
            raise SetupError(f"unknown setting {key!r}{hint}")
        if (other := spellings.setdefault(name, key)) != key:
            raise SetupError(f"{other} and {key} are the same setting; give one of them")
    return {name: values[key] for name, key in spellings.items()}


def as_listed(name: str, value: Any) -> Any:
    """The other forms of the settings that are lists."""
    match name, value:
        case "pipelines" | "lora" | "api_key_digests", str():
            return [value]
        case "served_model_name", [str(only)]:
            return only or None
        case "lora", dict():
            return [f"{adapter}={source or ''}" for adapter, source in value.items()]
        case "models", list():
            return [{"model": x} if isinstance(x, str) else x for x in value]
    return value
