"""What a model family must say about itself. docs/extending.md shows how to add one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from volery.common.heads import HeadSpec, HeadStep
from volery.workers.models.keys import Neutral
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


class Family:
    """A subclass in families/ overrides whatever differs from a Llama with no biases.

    `config` is transformers' configuration, which has the family's defaults.
    """

    model_type: ClassVar[str]  # in config.json
    name: ClassVar[str]  # as its architectures begin: "Llama" for LlamaForCausalLM
    wrappers: ClassVar[tuple[str, ...]] = ()  # the model_type of each multimodal model around it
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)  # those that it computes
    own_code: ClassVar[str] = (
        "(?!)"  # a pattern for `auto_map` entries that transformers has taken in
    )
    # The numbers in config.json that only this family reads, each with its range. A range of
    # integers is for an integer, and one that starts at 0 takes null too.
    own_keys: ClassVar[Mapping[str, tuple[float, float]]] = {}
    # Its other keys: those that it reads, and those whose other values are refused.
    parsed_keys: ClassVar[tuple[str, ...]] = ()
    neutral_keys: ClassVar[Neutral] = {}
    overflows_float16: ClassVar[bool] = False  # its activations do
    is_encoder: ClassVar[bool] = False
    spare_tensors: ClassVar[str] = "(?!)"  # a pattern for those of heads that are not in use
    # Parts of its tensors' names, each with what Llama has in its place.
    renamed_tensors: ClassVar[Mapping[str, str]] = {}

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        heads = config.num_attention_heads
        return LayerSpec(
            hidden=config.hidden_size,
            intermediate=getattr(config, "intermediate_size", 0),
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            eps=config.rms_norm_eps,
        )

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        layer, window = self.layer(config), getattr(config, "sliding_window", None) or 0
        windowed = (
            replace(layer, window=window) if "sliding_attention" in self.layer_types else layer
        )
        return [windowed if x == "sliding_attention" else layer for x in layer_types_of(config)]

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        """By the names that its layers give. `values` are config.json's own."""
        return {"": RopeSource(values)}

    def classifier(self, config: PreTrainedConfig) -> HeadSpec:
        """The head of its `ForSequenceClassification` form."""
        return HeadSpec("last", (HeadStep("linear", "score", config.num_labels or 0),))

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return VocabularySpec(size=config.vocab_size, eps=config.rms_norm_eps)


WITH_WINDOWS = "full_attention", "sliding_attention"


def layer_types_of(config: PreTrainedConfig) -> list[str]:
    usual = WITH_WINDOWS[bool(getattr(config, "sliding_window", None))]
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def expert_keys(*names: str) -> dict[str, tuple[float, float]]:
    """For `own_keys`: counts of experts, and their widths."""
    return dict.fromkeys(names, (1, 1 << 18))
