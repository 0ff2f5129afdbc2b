"""A body's sampling parameters."""

import re
from collections.abc import Mapping
from typing import Any

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.sampling import SamplingParams
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.bodies import PLAIN_PARAMETERS, Generate, StructuredOutputs


def sampling_params(body: Generate, defaults: Mapping[str, Any], **more: Any) -> SamplingParams:
    """`defaults` are the model's, for what the body leaves out."""
    if not all(re.fullmatch("-?[0-9]{1,10}", key) for key in body.logit_bias):
        raise InvalidRequest("logit_bias", "its keys must be token ids")
    bias = {int(key): amount for key, amount in body.logit_bias.items()}
    same = {name: getattr(body, name) for name in PLAIN_PARAMETERS}
    same |= {name: x for name, x in defaults.items() if name not in body.model_fields_set}
    return SamplingParams(logit_bias=bias, **same | _constraint(body) | more)


def _constraint(body: Generate) -> Json:
    """OpenAI's way to ask for structured output, and vLLM's two."""
    asked, outputs = body.response_format, body.structured_outputs or StructuredOutputs()
    if asked and (asked.type == "json_schema") != bool(asked.json_schema):
        raise InvalidRequest("response_format", "has json_schema exactly if that is its type")
    offered = [
        ("json_schema", asked and asked.json_schema and asked.json_schema.schema_),
        ("json_object", (asked and asked.type == "json_object") or outputs.json_object or None),
        *(("json_schema", x) for x in (outputs.json_, body.guided_json)),
        *(("regex", x) for x in (outputs.regex, body.guided_regex)),
        *(("choice", x) for x in (outputs.choice, body.guided_choice)),
    ]
    if len(given := [(name, x) for name, x in offered if x is not None]) > 1:
        raise InvalidRequest("response_format", "give only one kind of structured output")
    return dict(given)
