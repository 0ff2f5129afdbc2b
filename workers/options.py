"""An engine's settings. The cluster's settings, flags and YAML keys extend these."""

from dataclasses import dataclass
from typing import Literal

from volery.common.options import Options, setting
from volery.protos.api.errors import SetupError

USUAL_LORAS, MOST_LORA_RANK = 8, 512
MOST_TIER_TOKENS = 10**10

CompileMode = Literal["background", "wait", "off"]


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes a GPU if there is one")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "arithmetic and KV type; auto is float32 on a CPU, and on a GPU bfloat16 unless the "
        "checkpoint is float16",
    )
    kv_dtype: Literal["auto", "float16", "int8"] = setting(
        "auto", "rounds the KV cache, to hold more; float16 is for a CPU, and auto is `dtype`"
    )
    quantization: Literal["int8", "int4", "fp8"] | None = setting(
        None, "quantise 16-bit weights at load, which changes answers a little"
    )
    allow_unsupported: bool = setting(
        False, "serve a checkpoint whose options, tensors or code Volery would ignore"
    )
    max_context: int | None = setting(
        None, "most tokens in a sequence, prompt and output together (default: the model's)"
    )
    kv_tokens: int | None = setting(
        None, "size of each worker's KV pool (default: what memory_fraction leaves)"
    )
    host_kv_tokens: int = setting(0, "size of each worker's KV tier in host memory")
    disk_kv: str | None = setting(None, "a folder for a KV tier that outlives a restart")
    disk_kv_tokens: int | None = setting(
        None, "its size for each worker (default: 16 pools, within a tenth of the free disk)"
    )
    memory_fraction: float | None = setting(
        None, "share of a device's memory for its workers (default: 0.9 of a GPU, 0.5 of RAM)"
    )
    max_running: int = setting(256, "most sequences in a worker's batch")
    max_step_tokens: int | None = setting(
        None, "most tokens in one step (default: 512 on a CPU, 8192 on a GPU)"
    )
    block_size: int = setting(16, "tokens in a KV block: a power of two from 4 to 256")
    batching: Literal["bandit", "q-learning", "rule", "fcfs"] = setting(
        "bandit", "who runs together: one of Feather's stop policies, or first come, first served"
    )
    max_wait_s: float = setting(10.0, "how long Feather may pass a request over; 0 is no bound")
    share_wait_s: float = setting(
        2.0, "how long a sequence waits at a full batch before a larger owner's gives way to it"
    )
    shared_attention: bool = setting(True, "read a prefix once for all the sequences that share it")
    cuda_graphs: bool = setting(True, "on a GPU, replay small steps and pipelines from CUDA graphs")
    overlap: bool | None = setting(
        None, "queue the next step or pipeline batch before this one is read (default: on a GPU)"
    )
    max_loras: int | None = setting(
        None, "LoRA adapters on the device at once (default: 8; on a GPU, 0 unless --lora is given)"
    )
    max_lora_rank: int = setting(64, "the highest rank of an adapter")
    speculate: str | None = setting(
        None,
        "off, suffix, or a draft model with the same tokenizer; the text is the same with any "
        "(default: suffix on a CPU, off on a GPU)",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [2**i for i in range(2, 9)]
        self._require("block_size", self.block_size in sizes, "a power of two from 4 to 256")
        self._at_least(max_context=2, kv_tokens=self.block_size, max_running=1, max_step_tokens=1)
        self._fraction("memory_fraction")
        for name, none in (("host_kv_tokens", 0), ("disk_kv_tokens", None)):
            holds = (x := getattr(self, name)) == none or self.block_size <= x <= MOST_TIER_TOKENS
            self._require(name, holds, f"from one block to {MOST_TIER_TOKENS:,}")
        self._require("disk_kv", self.disk_kv != "", "a folder")
        if self.disk_kv_tokens and not self.disk_kv:
            raise SetupError("disk_kv_tokens needs disk_kv, the folder")
        self._require("speculate", self.speculate != "", "off, suffix or a model")
        self._at_least(max_wait_s=0, share_wait_s=0)
        self._require("max_loras", 0 <= (self.max_loras or 0) <= 256, "from 0 to 256")
        self._require(
            "max_lora_rank",
            1 <= self.max_lora_rank <= MOST_LORA_RANK,
            f"from 1 to {MOST_LORA_RANK}",
        )

    def lora_slots(self, on_gpu: bool) -> int:
        """Internal: on a GPU they take memory from the start, and on a CPU as they fill."""
        return USUAL_LORAS * (not on_gpu) if self.max_loras is None else self.max_loras

    def drafter(self, on_gpu: bool) -> str:
        """Internal: `speculate`, with its default."""
        return self.speculate or ("off" if on_gpu else "suffix")

    @property
    def draft_model(self) -> str | None:
        """Internal."""
        return None if self.speculate in ("off", "suffix") else self.speculate

    @property
    def has_tiers(self) -> bool:
        """Internal."""
        return bool(self.host_kv_tokens or self.disk_kv)

    def check_ranks(self, ranks: int) -> None:
        """Internal."""
        if self.has_tiers and ranks > 1:
            raise SetupError(
                "KV tiers are not split over devices: host_kv_tokens and disk_kv need no "
                "tensor_parallel"
            )

    def step_tokens(self, on_gpu: bool) -> int:
        """Internal: the most tokens in a step, and in a run that packs pipeline requests."""
        return self.max_step_tokens or (8192 if on_gpu else 512)

    def check_device(self, on_gpu: bool) -> None:
        """Internal: the options that depend on the device, once that is known."""
        if not on_gpu and self.dtype not in ("auto", "float32"):
            raise SetupError(f"--dtype {self.dtype} needs a GPU; a CPU computes in float32")
        if on_gpu and self.kv_dtype == "float16":
            raise SetupError(
                "--kv-dtype float16 is for a CPU; on a GPU, auto is the type of --dtype"
            )
