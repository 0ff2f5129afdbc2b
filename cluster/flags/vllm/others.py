"""The common flags of vLLM's that stand for no setting.

One is ignored if answers and safety are the same without it. Any that is not listed is refused.
"""

from volery.cluster.flags.vllm.rules import (
    ALWAYS,
    Given,
    Meaning,
    Rule,
    choice,
    each,
    ignored,
    refused,
)
from volery.protos.api.sampling import MAX_TOP_LOGPROBS

_TEXT_ONLY = "Volery serves text, and refuses images, audio and video"
_KERNELS = "Volery chooses its own kernels and graphs"
_FILES = Meaning(notice="has no effect: Volery reads the Hugging Face files of a checkpoint")
_NEEDS_FILES = "Volery needs config.json, tokenizer.json and safetensors weights"
_OWN_TOKENIZER = "Volery uses the model's own tokenizer; put another in a copy of the model"
_PROXY = "leave that to a proxy in front of Volery"


def _own_tokenizer(value: object, given: Given) -> Meaning:
    return refused(_OWN_TOKENIZER, unless=(given.get("model"),)).read(value, given)


_IGNORED: dict[str, Rule] = {
    "trust_remote_code": ignored(
        "Volery runs no code of a checkpoint's, and refuses one that needs it", "nothing"
    ),
    "enable_auto_tool_choice": ignored("tools work without it", "nothing"),
    **each(
        "enable_chunked_prefill enable_request_id_headers enable_prompt_tokens_details "
        "language_model_only",
        ignored(ALWAYS, "nothing"),
    ),
    **each(
        "limit_mm_per_prompt mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb "
        "mm_processor_cache_type mm_processor_kwargs media_io_kwargs allowed_local_media_path",
        ignored(_TEXT_ONLY),
    ),
    "allowed_media_domains": ignored(_TEXT_ONLY, "several"),
    "skip_mm_profiling": ignored(_TEXT_ONLY, "nothing"),
    **each(
        "attention_backend attention_config moe_backend linear_backend mamba_backend "
        "gdn_prefill_backend all2all_backend kernel_config compilation_config optimization_level "
        "max_cudagraph_capture_size performance_mode",
        ignored(_KERNELS),
    ),
    "cudagraph_capture_sizes": ignored(_KERNELS, "several"),
    **each(
        "disable_custom_all_reduce enable_flashinfer_autotune disable_hybrid_kv_cache_manager",
        ignored(_KERNELS, "nothing"),
    ),
    **each(
        "enable_expert_parallel enable_eplb",
        ignored("each tensor-parallel rank has a part of every expert", "nothing"),
    ),
    **each(
        "distributed_executor_backend data_parallel_backend", ignored("workers always run on Ray")
    ),
    **each(
        "disable_log_stats disable_uvicorn_access_log",
        ignored("Volery prints no such lines", "nothing"),
    ),
    **each("uvicorn_log_level max_log_len", ignored("Volery prints no such lines")),
    **each(
        "guided_decoding_backend structured_outputs_config",
        ignored("structured output uses llguidance, after any reasoning"),
    ),
    "prefix_caching_hash_algo": ignored("Volery has its own hash of blocks"),
    "eplb_config": ignored("experts do not move"),
    "numa_bind": ignored("workers are not bound to cores", "nothing"),
    "seed": ignored("give each request a `seed`"),
    "scheduling_policy": ignored("a request's `priority` always counts"),
    "max_logprobs": ignored(f"a request may ask for {MAX_TOP_LOGPROBS}"),
    "max_cpu_loras": ignored("--max-loras counts the adapters on the device"),
    "swap_space": ignored("--host-kv-tokens keeps KV in host memory"),
    "tokenizer_mode": choice({"auto hf slow mistral": _FILES}, _NEEDS_FILES),
    "config_format": choice({"auto hf mistral": _FILES}, _NEEDS_FILES),
    "load_format": choice(
        {"auto hf mistral safetensors fastsafetensors instanttensor runai_streamer": _FILES},
        _NEEDS_FILES,
    ),
}

_REFUSED: dict[str, Rule] = {
    "enable_prefix_caching": refused(
        "the prefix cache cannot be turned off; a request's `cache_salt` keeps its prompt apart",
        "nothing",
        unless=(True,),
    ),
    **each(
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size",
        refused("only --tensor-parallel-size splits a model", unless=("1",)),
    ),
    **each(
        "nnodes node_rank master_addr master_port data_parallel_address data_parallel_rpc_port "
        "data_parallel_rank data_parallel_start_rank data_parallel_size_local",
        refused("for several nodes, start Ray on them, and give --ray-address and --workers"),
    ),
    "headless": refused("a node joins with `ray start`", "nothing"),
    **each(
        "hf_overrides hf_config_path rope_scaling rope_theta",
        refused("make the change in the config.json of a copy of the model"),
    ),
    "tokenizer": Rule(_own_tokenizer),
    "tokenizer_revision": refused(_OWN_TOKENIZER),
    "pooler_config": refused("pooling follows the model's files, or a pipeline's `embed` node"),
    "override_generation_config": refused(
        "edit the generation_config.json of a copy of the model, and give --generation-config auto"
    ),
    "default_chat_template_kwargs": refused(
        "send `chat_template_kwargs` with each request, or set them in a --chat-template"
    ),
    "chat_template_content_format": refused(
        "a template is given each message's text as a string", unless=("auto", "string")
    ),
    "quantization_config": refused("give --quantization int8, int4 or fp8"),
    "cpu_offload_gb": refused("weights stay on the device; try --quantization", unless=("0",)),
    **each("kv_cache_memory_bytes num_gpu_blocks_override", refused("give --kv-tokens")),
    **each(
        "kv_transfer_config kv_offloading_size kv_offloading_backend",
        refused("Volery has KV tiers of its own: give --host-kv-tokens or --disk-kv"),
    ),
    "logprobs_mode": refused("logprobs are the model's own", unless=("raw_logprobs",)),
    "hf_token": refused("set HF_TOKEN"),
    "download_dir": refused("set HF_HUB_CACHE"),
    **each(
        "allowed_origins middleware root_path uds ssl_ciphers",
        refused(_PROXY),
    ),
    "disable_fastapi_docs": refused(_PROXY, "nothing"),
    **each(
        "tool_parser_plugin reasoning_parser_plugin logits_processors",
        refused("Volery loads no plug-ins; docs/extending.md has guides"),
    ),
    "enable_sleep_mode": refused("give --workers 0 and --max-workers to scale to zero", "nothing"),
}

OTHERS = _IGNORED | _REFUSED
