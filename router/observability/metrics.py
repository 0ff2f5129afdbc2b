"""The metrics. Ray exports them as `ray_volery_NAME`, and /metrics has vLLM's as `vllm:NAME`.

Labels come from the settings and the code, never from a request. `worker` is a slot, which a
replacement inherits, and not a replica's id. Each router counts its own requests, and gives Ray the
whole cluster's gauges.
"""

from collections.abc import Sequence
from typing import Any

from volery.router.observability.instruments import Counter, Gauge, Histogram, Instrument

_SECONDS = [x * 10.0**power for power in range(-3, 3) for x in (1, 2, 5)]
_SIZES = [2.0**power for power in range(11)]

# These are vLLM's, as an alert may name a bucket.
_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_FIRST_TOKEN += [10, 20, 40, 80, 160, 640, 2560]
_NEXT_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5]
_NEXT_TOKEN += [10, 20, 40, 80]
_PHASE = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60]
_PHASE += [120, 240, 480, 960, 1920, 7680]
_TOKENS = [x * 10**power for power in range(6) for x in (1, 2, 5)]


class Metrics:
    def __init__(self, kinds: Any, model: str) -> None:
        """`kinds` is ray.util.metrics, or None where there is no Ray."""
        counters: list[Counter] = []

        def in_ray(kind: str, name: str, text: str, *labels: str, **more: Any) -> Any:
            if not kinds:
                return None
            make = getattr(kinds, kind)
            metric = make(f"volery_{name}", text, tag_keys=("model_name", *labels), **more)
            return metric.set_default_tags({"model_name": model})

        def count(name: str, text: str, *labels: str, keeps: str = "") -> Counter:
            counters.append(Counter(name, text, in_ray("Counter", name, text, *labels), keeps))
            return counters[-1]

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, in_ray("Gauge", name, text, *labels))

        def seconds(name: str, text: str, *labels: str, vllm: Sequence[float] = ()) -> Histogram:
            name = f"{name}_seconds"
            exported = in_ray("Histogram", name, text, *labels, boundaries=_SECONDS)
            return Histogram(name, text, exported, vllm)

        def of_request(name: str, text: str, bounds: Sequence[float]) -> Histogram:
            """For /metrics alone: a call of Ray's costs many times as much."""
            return Histogram(f"request_{name}", text, None, bounds)

        self.first_token = seconds(
            "time_to_first_token", "From arrival at the router", vllm=_FIRST_TOKEN
        )
        self.inter_token = seconds(
            "inter_token_latency", "Between a worker's steps", vllm=_NEXT_TOKEN
        )
        self.queue_time = seconds(
            "request_queue_time", "In the router's and the worker's queues", vllm=_PHASE
        )
        self.end_to_end = seconds("e2e_request_latency", "Of finished requests", vllm=_PHASE)
        self.prefill_time = of_request("prefill_time_seconds", "First step to first token", _PHASE)
        self.decode_time = of_request("decode_time_seconds", "First token to last", _PHASE)
        self.inference_time = of_request("inference_time_seconds", "Prefill and decode", _PHASE)
        self.token_time = of_request(
            "time_per_output_token_seconds", "A request's mean, in decode", _NEXT_TOKEN
        )
        self.prompt_length = of_request("prompt_tokens", "Of each finished request", _TOKENS)
        self.output_length = of_request("generation_tokens", "Of each of its choices", _TOKENS)
        self.longest_output = of_request("max_num_generation_tokens", "Of its longest", _TOKENS)
        self.asked_length = of_request("params_max_tokens", "Its max_tokens, if given", _TOKENS)
        self.asked_choices = of_request("params_n", "Its n", (1, 2, 5, 10, 20))
        self.step_size = Histogram("iteration_tokens_total", "Of each engine step", None, ())
        self.successes = count(
            "request_success", "Choices that ended", "finished_reason", keeps="finished_reason"
        )
        self.prompt_tokens = count("prompt_tokens", "Of requests that began")
        self.output_tokens = count("generation_tokens", "Tokens drawn", "worker")
        self.cache_queries = count("prefix_cache_queries", "Prompt tokens that were looked up")
        self.cache_hits = count("prefix_cache_hits", "Prompt tokens found in the cache")
        self.preemptions = count("num_preemptions", "Sequences put back for lack of KV", "worker")
        self.drafted = count("spec_decode_num_draft_tokens", "Guesses that steps checked", "worker")
        self.accepted = count("spec_decode_num_accepted_tokens", "Those that were right", "worker")
        self.running = gauge("num_requests_running", "Sequences in the batch", "worker")
        self.waiting = gauge("num_requests_waiting", "In the router or the worker", "worker")
        self.kv_use = gauge("kv_cache_usage_perc", "Share of the pool in use, 0 to 1", "worker")
        # /metrics needs no key. It has all of the above, and none of the rest.
        self.of_vllm: list[Instrument] = list(vars(self).values())

        self.failures = count("request_failure", "Requests refused or failed", "reason")
        self.workers = gauge("workers", "Workers that the router is linked to")
        self.asleep = gauge("asleep", "1 while it has scaled to zero, and no request waits")
        self.fallback = gauge("slow_fallback", "1 if kernels or a pipeline fell back", "worker")
        self.moves = count("moved_requests", "Requests that went on from a lost worker")
        self.placed = count("placed_requests", "Requests handed to a worker", "worker")
        self.expected_hits = count("placement_expected_hits", "Tokens that placement counted on")
        self.loaded = count("kv_loaded_tokens", "From a tier or a peer", "worker", "source")
        self.tip_tokens = gauge("feather_tip_tokens", "Prefix that the batch shares", "worker")
        self.stop_share = gauge("feather_stop_share", "Of Feather's decisions, STOPs", "worker")
        about = "auction_round_size", "Of each request's round"
        self.round_size = Histogram(*about, in_ray("Histogram", *about, boundaries=_SIZES), ())
        self.prices = count("auction_price_credits", "What the rounds asked of their requests")
        self.ledger_away = gauge("ledger_away", "1 while the ledger does not answer")
        self.pipeline_time = seconds("pipeline_latency", "From arrival to result", "pipeline")
        self.node_time = seconds("pipeline_node", "A node's time in a run", "pipeline", "node")
        self.counters = counters
