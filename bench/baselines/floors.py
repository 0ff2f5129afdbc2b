"""The least that a workload needs: its arithmetic, and the bytes that it must read."""

from collections.abc import Mapping

from volery.bench.workloads.synthetic import LABELS, BeamSearch, Generation, Ranking, Workload
from volery.workers.kv.layout import KVLayout
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder
from volery.workers.models.layers import experts
from volery.workers.models.layers.contents import active_parameters


def useful_flops(config: ModelConfig, work: Workload) -> float:
    """Products and full attention, with shared tokens counted once, and no masked or padded
    work."""
    c = config
    match work:
        case Ranking():
            prefixes, shared, own = 1, len(work.prefix), [len(x) for x in work.candidates]
            head = len(own) * len(LABELS)
        case BeamSearch():
            prefixes, shared, own = 1, len(work.prompt), [work.steps - 1] * work.width
            head = (1 + sum(own)) * c.vocab_size
        case Generation():
            prefixes, shared = len(work.groups()), work.shared_tokens
            lengths = zip(work.prompts, work.output_lengths, strict=True)
            own = [len(prompt) - shared + n - 1 for prompt, n in lengths]
            head = sum(work.output_lengths) * c.vocab_size
    keys = prefixes * shared * (shared + 1) / 2 + sum(n * (shared + (n + 1) / 2) for n in own)
    products = (prefixes * shared + sum(own)) * sum(map(active_parameters, c.layers))
    attention = 2 * keys * sum(x.q_width for x in c.layers if not (x.delta or x.window))
    return 2 * (products + attention + head * c.layer.hidden)


def least_bytes(decoder: Decoder, work: Workload) -> float:
    """The weights at each step, and the KV that decoding reads, a shared prefix once a step."""
    if not isinstance(work, Generation):
        return decoder.weight_bytes * getattr(work, "steps", 1)
    steps, shared = max(work.output_lengths), work.shared_tokens
    lengths = zip(work.prompts, work.output_lengths, strict=True)
    reads = sum((n - 1) * (len(prompt) - shared + n / 2) for prompt, n in lengths)
    reads += (steps - 1) * len(work.groups()) * shared
    return steps * _step_bytes(decoder) + reads * KVLayout.of(decoder, 1).bytes_per_token


def floor_seconds(decoder: Decoder, work: Workload, ceilings: Mapping[str, float]) -> float:
    arithmetic = useful_flops(decoder.config, work) / ceilings["flops"]
    return max(arithmetic, least_bytes(decoder, work) / ceilings["bytes_per_s"])


def _step_bytes(decoder: Decoder) -> float:
    """Of its experts, a step may need only one token's."""
    spared = 0.0
    for layer in decoder.layers:
        if e := layer.spec.experts:
            own = sum(
                x.nbytes for name, x in layer.plain.items() if name.startswith(experts.MATRICES)
            )
            spared += own * (1 - e.routing.top_k / e.count)
    return decoder.weight_bytes - spared
