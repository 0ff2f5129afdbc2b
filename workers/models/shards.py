"""One rank's slice of a model. gang.py says how the ranks work together."""

from dataclasses import replace

from torch import Tensor

from volery.protos.api.errors import SetupError
from volery.workers.models.config import ModelConfig
from volery.workers.models.weights import WeightSource


def check_ranks(config: ModelConfig, ranks: int) -> None:
    """The KV heads divide the heads, so what divides them divides both."""
    if config.kv_heads % ranks:
        sizes = ", ".join(str(n) for n in range(1, config.kv_heads + 1) if not config.kv_heads % n)
        raise SetupError(
            f"tensor_parallel {ranks} does not divide the model's {config.heads} heads and "
            f"{config.kv_heads} KV heads; the sizes that do are {sizes}"
        )


def shard(
    config: ModelConfig, read: WeightSource, rank: int, ranks: int
) -> tuple[ModelConfig, WeightSource]:
    """The slice as if it were a whole, narrower model."""
    check_ranks(config, ranks)
    q, kv, inner = (
        config.heads * config.head_dim,
        config.kv_heads * config.head_dim,
        config.intermediate,
    )
    # For each projection, the axis of its matrix that is cut, and that axis's whole length.
    cuts = {"q": (0, q), "k": (0, kv), "v": (0, kv), "o": (1, q)}
    cuts |= {"gate": (0, inner), "up": (0, inner), "down": (1, inner)}

    def span(length: int) -> tuple[int, int]:
        start = length * rank // ranks
        return start, length * (rank + 1) // ranks - start

    def read_slice(name: str, shape: tuple[int, ...]) -> Tensor:
        axis, length = cuts.get(name.split(".")[-2].removesuffix("_proj"), (len(shape), 0))
        if axis >= len(shape):  # it is no projection, or is a bias that is added once
            return read(name, shape)
        return read(name, (*shape[:axis], length, *shape[axis + 1 :])).narrow(axis, *span(length))

    heads, kv_heads = config.heads // ranks, config.kv_heads // ranks
    return replace(config, heads=heads, kv_heads=kv_heads, intermediate=span(inner)[1]), read_slice
