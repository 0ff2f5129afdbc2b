"""Describes a head: the few small layers between a pooled state and a vector or its logits."""

from typing import NamedTuple

from volery.protos.pipeline.schema import Pooling

ACTIVATIONS = "relu", "gelu", "silu", "tanh", "sigmoid"


class HeadStep(NamedTuple):
    kind: str  # linear, layer_norm, normalize, or an activation
    name: str = ""  # the first two are stored as NAME.weight, and perhaps NAME.bias
    width: int = 0  # of their result
    bias: bool = False
    eps: float = 0
    folder: str | None = None  # within the model's, if it has a file of its own


class HeadSpec(NamedTuple):
    pooling: Pooling
    steps: tuple[HeadStep, ...]

    def stored_shapes(self, width: int) -> list[dict[str, tuple[int, ...]]]:
        """For each step, given the width of the pooled state."""
        found = []
        for step in self.steps:
            shapes: dict[str, tuple[int, ...]] = {}
            if step.name:
                matrix = step.kind == "linear"
                shapes[f"{step.name}.weight"] = (step.width, width) if matrix else (width,)
                width = step.width if matrix else width
            if step.bias:
                shapes[f"{step.name}.bias"] = (width,)
            found.append(shapes)
        return found
