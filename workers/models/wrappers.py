"""Finds the text model in a multimodal model's configuration. Its other parts are not loaded."""

from typing import Any

from transformers import CONFIG_MAPPING

from volery.protos.api.errors import SetupError
from volery.workers.models.registry import FAMILIES

# The outer configuration's keys that hold for the text model too.
_OUTER = (
    *("dtype", "torch_dtype", "tie_word_embeddings", "id2label", "num_labels"),
    *("quantization_config", "compression_config", "auto_map", "custom_pipelines"),
)


def unwrap(values: dict[str, Any]) -> dict[str, Any]:
    """The values as they would be for the text model alone."""
    wrapper = values.get("model_type")
    if not (inside := [x for x in FAMILIES.values() if wrapper in x.wrappers]):
        return values
    if not isinstance(text := values.get("text_config"), dict):
        raise SetupError(f"config.json has model_type {wrapper}, and needs its text_config")
    outer: Any = CONFIG_MAPPING[str(wrapper)]
    text = {
        "model_type": inside[0].model_type,
        "tie_word_embeddings": outer.tie_word_embeddings,
    } | text
    text |= {key: values[key] for key in _OUTER if values.get(key) is not None}
    ends = (x.get("eos_token_id") for x in (values, text))
    text["eos_token_id"] = [i for x in ends for i in (x if isinstance(x, list) else [x])]
    text["architectures"] = named = values.get("architectures")
    if isinstance(named, list) and str(text["model_type"]) in FAMILIES:
        own, name = outer.__name__.removesuffix("Config"), inside[0].name
        named = (str(x).replace("ForConditionalGeneration", "ForCausalLM") for x in named)
        text["architectures"] = [x.replace(own, name, 1) for x in named]
    return text
