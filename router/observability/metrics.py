"""The metrics, which Ray exports as `ray_volery_NAME`. Where vLLM has one of the same meaning, NAME
is vLLM's.

Labels come from the settings and the code, never from a request. `worker` is a slot, which a
replacement inherits, and not a replica's id. Each router counts its own requests, and gives the
whole cluster's gauges.
"""

from typing import Any

_SECONDS = [x * 10.0**power for power in range(-3, 3) for x in (1, 2, 5)]
_SIZES = [2.0**power for power in range(11)]


class Metrics:
    def __init__(self, kinds: Any, model: str) -> None:
        """`kinds` is ray.util.metrics."""

        def make(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            metric = kind(f"volery_{name}", text, tag_keys=("model_name", *labels), **more)
            return metric.set_default_tags({"model_name": model})

        def count(name: str, text: str, *labels: str) -> Any:
            return make(kinds.Counter, name, text, *labels)

        def gauge(name: str, text: str, *labels: str) -> Any:
            return make(kinds.Gauge, name, text, *labels)

        def seconds(name: str, text: str, *labels: str) -> Any:
            return make(kinds.Histogram, f"{name}_seconds", text, *labels, boundaries=_SECONDS)

        self.first_token = seconds("time_to_first_token", "From arrival at the router")
        self.inter_token = seconds("inter_token_latency", "Between a worker's steps")
        self.queue_time = seconds("request_queue_time", "In the router's and the worker's queues")
        self.end_to_end = seconds("e2e_request_latency", "Of generations that were finished")
        self.successes = count("request_success", "Choices that ended", "finished_reason")
        self.failures = count("request_failure", "Requests refused or failed", "reason")
        self.prompt_tokens = count("prompt_tokens", "Of generations that began")
        self.output_tokens = count("generation_tokens", "Tokens drawn", "worker")
        self.cache_queries = count("prefix_cache_queries", "Prompt tokens that were looked up")
        self.cache_hits = count("prefix_cache_hits", "Prompt tokens found in the cache")
        self.preemptions = count("num_preemptions", "Sequences put back for lack of KV", "worker")
        self.drafted = count("spec_decode_num_draft_tokens", "Guesses that steps checked", "worker")
        self.accepted = count("spec_decode_num_accepted_tokens", "Those that were right", "worker")
        self.running = gauge("num_requests_running", "Sequences in the batch", "worker")
        self.waiting = gauge("num_requests_waiting", "In the router or the worker", "worker")
        self.kv_use = gauge("kv_cache_usage_perc", "Share of the pool in use, 0 to 1", "worker")

        self.workers = gauge("workers", "Workers that the router is linked to")
        self.asleep = gauge("asleep", "1 while it has scaled to zero, and no request waits")
        self.fallback = gauge("slow_fallback", "1 if kernels or a pipeline fell back", "worker")
        self.moves = count("moved_requests", "Requests that went on from a lost worker")
        self.placed = count("placed_requests", "Requests handed to a worker", "worker")
        self.expected_hits = count("placement_expected_hits", "Tokens that placement counted on")
        self.loaded = count("kv_loaded_tokens", "From a tier or a peer", "worker", "source")
        self.tip_tokens = gauge("feather_tip_tokens", "Prefix that the batch shares", "worker")
        self.stop_share = gauge("feather_stop_share", "Of Feather's decisions, STOPs", "worker")
        self.round_size = make(
            kinds.Histogram, "auction_round_size", "Of each request's round", boundaries=_SIZES
        )
        self.prices = count("auction_price_credits", "What the rounds asked of their requests")
        self.ledger_away = gauge("ledger_away", "1 while the ledger does not answer")
        self.pipeline_time = seconds("pipeline_latency", "From arrival to result", "pipeline")
        self.node_time = seconds("pipeline_node", "A node's time in a run", "pipeline", "node")
