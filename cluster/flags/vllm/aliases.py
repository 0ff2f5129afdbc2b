"""The flags of vLLM's that stand for settings."""

import re
from decimal import Decimal
from typing import Any

from volery.cluster.flags.keys import digest_of
from volery.cluster.flags.vllm.rules import (
    Given,
    Meaning,
    Rule,
    alias,
    as_list,
    as_object,
    choice,
    is_on,
    switch,
)
from volery.protos.api.errors import SetupError
from volery.workers.options import USUAL_LORAS

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_PUBLISHED_FORMATS = (
    "awq auto_awq awq_marlin gptq auto_gptq gptq_marlin moe_wna16 compressed-tensors modelopt "
    "modelopt_fp4 mxfp4 gpt_oss_mxfp4"
)
_CERT_NONE, _CERT_REQUIRED = "0", "2"  # the ssl module's numbers


def _count(value: object) -> int:
    if not (parts := re.fullmatch(r"(\d{1,12}(?:\.\d+(?=[kmg]))?)([kmgKMG]?)", str(value).strip())):
        raise SetupError(f"must be a number such as 4096, 32k or 32K, not {str(value)[:100]!r}")
    return int(Decimal(parts[1]) * _UNITS[parts[2]])


def _context(value: object) -> int | None:
    """A sequence never outgrows the pool, so the default is the longest that fits."""
    return None if str(value).lower() in ("-1", "auto") else _count(value)


def _respelt(setting: str, meanings: dict[str, Meaning]) -> Rule:
    """For a flag that both have. Its other values are the setting's to judge."""
    return Rule(lambda value, _: meanings.get(str(value), Meaning({setting: value})))


def _keys(keys: Any, _: Given) -> Meaning:
    return Meaning({"api_key_digests": [digest_of(x) for x in as_list(keys) or [""]]})


def _adapters(modules: Any, _: Given) -> Meaning:
    def as_pair(module: Any) -> str:
        if isinstance(module, str) and not module.lstrip().startswith("{"):
            return module
        if not all((entry := as_object(module)).get(x) for x in ("name", "path")):
            raise SetupError("each adapter needs a name and a path")
        return f"{entry['name']}={entry['path']}"

    return Meaning({"lora": [as_pair(x) for x in as_list(modules) if x]})


def _enable_lora(value: object, given: Given) -> Meaning:
    """On a GPU, adapters that are loaded later need slots from the start."""
    wanted = is_on(value) and given.get("max_loras") is None
    return Meaning({"max_loras": USUAL_LORAS} if wanted else {})


def _speculation(value: object, _: Given) -> Meaning:
    config = as_object(value)
    method = str(config.get("method") or ("ngram" if config.get("model") == "ngram" else ""))
    if method in ("ngram", "ngram_gpu", "suffix"):
        drafter = "suffix"
    elif method in ("", "draft_model"):
        if not (drafter := config.get("model", "")):
            raise SetupError("needs a method or a model")
    else:
        reason = f"Volery has no {method[:100]} drafts, and the text is the same without them"
        return Meaning(notice=f"has no effect: {reason}. --speculate has other kinds")
    tuned = bool(config.keys() - {"method", "model"})
    notice = "gives only the kind of drafts: Volery chooses their lengths by itself"
    return Meaning({"speculate": drafter}, notice * tuned)


def _runner(value: object, given: Given) -> Meaning:
    if value not in ("auto", "generate", "pooling"):
        raise SetupError("must be auto, generate or pooling")
    is_told = given.get("task") or given.get("convert") in ("embed", "classify")
    return Meaning({} if value == "auto" or (value == "pooling" and is_told) else {"task": value})


def _client_certificates(_: object, given: Given) -> Meaning:
    """vLLM asks for a certificate only if it has both flags."""
    authority = given.get("ssl_ca_certs") or given.get("tls_client_ca")
    if (need := given.get("ssl_cert_reqs") or _CERT_NONE) == _CERT_NONE:
        return Meaning(notice="has no effect: clients need a certificate with --ssl-cert-reqs 2")
    if need != _CERT_REQUIRED or not authority:
        raise SetupError("clients' certificates need both --ssl-cert-reqs 2 and --ssl-ca-certs")
    return Meaning({"tls_client_ca": authority})


def _values(setting: str, values: dict[str, object]) -> dict[str, Meaning]:
    return {theirs: Meaning({setting: ours}) for theirs, ours in values.items()}


_TOOL_FORMATS: dict[str, object] = {
    "hermes qwen3_json granite4": "hermes",
    "qwen3_coder qwen3_xml": "qwen-xml",
    "llama3_json llama4_json": "llama",
    "openai": "harmony",
    "gemma4": "gemma",
    "granite": "granite",
    "phi4_mini_json": "phi",
    "mistral hf": "auto",  # Mistral has two formats, and the template tells which
}
_REASONING_FORMATS: dict[str, object] = {
    "qwen3 deepseek_r1": "think",
    "openai_gptoss": "harmony",
    "gemma4": "gemma",
    "mistral": "mistral",
    "hf": "auto",
}
_BY_TEMPLATE = "leave the flag out to go by the chat template, or give"

ALIASES: dict[str, Rule] = {
    "model": alias("model"),
    "port": alias("http_port"),
    "api_key": Rule(_keys, "several"),
    "max_model_len": alias("max_context", _context),
    "max_num_seqs": alias("max_running", _count),
    "max_num_batched_tokens": alias("max_step_tokens", _count),
    "max_num_queued_reqs": alias("max_queue", _count),
    "max_num_queued_tokens": alias("max_queue_tokens", _count),
    "gpu_memory_utilization": alias("memory_fraction"),
    "device_memory_utilization": alias("memory_fraction"),
    "tensor_parallel_size": alias("tensor_parallel"),
    "data_parallel_size": alias("workers"),
    "api_server_count": alias("routers"),
    "shutdown_timeout": alias("drain_s"),
    "enforce_eager": switch("cuda_graphs", on=False),
    "async_scheduling": switch("overlap"),
    "disable_cascade_attn": switch("shared_attention", on=False),
    "enable_log_requests": switch("log_requests"),
    "disable_log_requests": switch("log_requests", on=False),
    "ssl_certfile": alias("tls_cert"),
    "ssl_keyfile": alias("tls_key"),
    "ssl_ca_certs": Rule(_client_certificates),
    "ssl_cert_reqs": Rule(_client_certificates),
    "lora_modules": Rule(_adapters, "several"),
    "enable_lora": Rule(_enable_lora, "nothing"),
    "speculative_config": Rule(_speculation),
    "runner": Rule(_runner),
    "convert": choice(
        {"auto none": Meaning()} | _values("task", {"embed": "embed", "classify": "classify"}),
        "give --task",
    ),
    "task": _respelt("task", _values("task", {"embedding": "embed", "score": "rerank"})),
    "dtype": _respelt("dtype", _values("dtype", {"half": "float16", "float": "float32"})),
    "quantization": choice(
        _values(
            "quantization",
            {"int8": "int8", "int4": "int4", "fp8 fp8_per_channel": "fp8", "None": None},
        )
        | {
            "fp8_per_tensor fp8_per_block": Meaning(
                {"quantization": "fp8"}, "is taken as fp8, which has a scale for each row"
            ),
            _PUBLISHED_FORMATS: Meaning(
                {"quantization": None}, "has no effect: a checkpoint's own format is used"
            ),
        },
        "give int8, int4 or fp8",
    ),
    "kv_cache_dtype": choice(
        _values("kv_dtype", {"auto": "auto", "float16": "float16"})
        | _values("kv_dtype", {"int8 int8_per_token_head": "int8"})
        | {
            "bfloat16": Meaning({"kv_dtype": "auto"}, "is taken as auto, the type of --dtype"),
            "fp8 fp8_e4m3 fp8_e5m2 fp8_per_token_head": Meaning(
                {"kv_dtype": "int8"}, "is taken as int8, which is Volery's 8-bit cache"
            ),
        },
        "the smallest here is int8",
    ),
    "generation_config": choice(
        _values("model_sampling_defaults", {"auto": True, "vllm": False}),
        "put that generation_config.json in the model's folder, and give auto",
    ),
    "tool_call_parser": choice(
        _values("tool_format", _TOOL_FORMATS), f"{_BY_TEMPLATE} --tool-format"
    ),
    "reasoning_parser": choice(
        _values("reasoning", _REASONING_FORMATS), f"{_BY_TEMPLATE} --reasoning"
    ),
}
