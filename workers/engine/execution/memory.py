"""The memory that a step needs, which the KV cache must leave free."""

from volery.kernels.reference.attention import QUERY_SLICE
from volery.protos.api.sampling import MAX_LISTED_IDS
from volery.workers.engine.scheduling.batch import MOST_DRAFTED_IN_A_STEP
from volery.workers.models.decoder import Decoder

# Prompt logprobs go through the head this many rows at a time: a step's worth would take gigabytes.
LOGPROB_ROWS = 128


def step_bytes(
    decoder: Decoder, max_running: int, max_step_tokens: int, drafts: bool = False
) -> int:
    """An upper bound on the memory that one step needs beyond the weights and the pool.

    It is calculated and not measured, so that it covers the reference kernels too, and does not
    depend on what other workers on the device are doing at the time. Every element counts 4 bytes.
    """
    c, vocab_size = decoder.config.layer, decoder.config.vocab_size
    layer = max_step_tokens * max(x.token_floats for x in decoder.config.layers)
    layer += max_step_tokens * 6 * c.token_input * len(decoder.layers)
    # The reference gathers a sequence's keys and values, and scores a slice of its queries.
    attention = decoder.max_context * (5 * c.q_width + 4 * c.heads * QUERY_SLICE)
    attention *= not decoder.kernels.own_attention
    # Logits, their copies for logprobs and for the draw, and a sort or the reference's int64 noise.
    rows = min(max_running + MOST_DRAFTED_IN_A_STEP * drafts, max_step_tokens)
    sampling = vocab_size * max(12 * rows, 3 * LOGPROB_ROWS)
    entries = min(vocab_size, 2 * (decoder.max_context + MAX_LISTED_IDS))
    penalties = 5 * max_running * entries  # while the table grows
    return 4 * (max_step_tokens * c.hidden + layer + attention + sampling + penalties)
