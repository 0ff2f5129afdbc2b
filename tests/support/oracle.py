"""transformers in float32, as the judge of tokens."""

import warnings

import torch

TIE = 1e-3


@torch.no_grad()
def logits_of(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def assert_greedy(model, prompt, output, allowed=None, logprobs=()):
    """Each output token is the oracle's best, given those before it. A near tie is reported."""
    assert output
    logits = logits_of(model, [*prompt, *output])[len(prompt) - 1 : -1]
    for entry, row in zip(logprobs, logits.log_softmax(-1), strict=False):
        assert abs(entry.logprob - row[entry.token_id]) < 5e-4
    for position, (row, token) in enumerate(zip(logits[:, :allowed], output, strict=True)):
        gap = (row.max() - row[token]).item()
        assert gap <= TIE, f"token {position} is {token}; transformers picks {row.argmax()}"
        if gap:
            warnings.warn(f"a tie at token {position}: scores {gap:.1e} apart", stacklevel=2)
