"""What a model family must say about itself. docs/extending.md shows how to add one."""

from collections.abc import Mapping
from typing import ClassVar

from transformers import PreTrainedConfig

from volery.common.heads import HeadSpec, HeadStep
from volery.workers.models.keys import Neutral
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


class Family:
    """A subclass in families/ overrides whatever differs from a Llama with no biases.

    `config` is transformers' configuration, which has the family's defaults.
    """

    model_type: ClassVar[str]  # in config.json
    name: ClassVar[str]  # as its architectures begin: "Llama" for LlamaForCausalLM
    # The numbers in config.json that only this family reads, each with its range.
    own_keys: ClassVar[Mapping[str, tuple[float, float]]] = {}
    # Its other keys: those that it reads, and those whose other values are refused.
    parsed_keys: ClassVar[tuple[str, ...]] = ()
    neutral_keys: ClassVar[Neutral] = {}
    is_encoder: ClassVar[bool] = False
    spare_tensors: ClassVar[str] = "(?!)"  # a pattern for those of heads that are not in use
    # Parts of its tensors' names, each with what Llama has in its place.
    renamed_tensors: ClassVar[Mapping[str, str]] = {}

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        heads = config.num_attention_heads
        return LayerSpec(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            eps=config.rms_norm_eps,
        )

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        """For a family whose layers differ from each other."""
        return [self.layer(config)] * config.num_hidden_layers

    def classifier(self, config: PreTrainedConfig) -> HeadSpec:
        """The head of its `ForSequenceClassification` form."""
        return HeadSpec("last", (HeadStep("linear", "score", config.num_labels or 0),))

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return VocabularySpec(size=config.vocab_size, eps=config.rms_norm_eps)
