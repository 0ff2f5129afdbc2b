"""The sampling parameters that a checkpoint suggests, for requests that do not give their own."""

from pathlib import Path
from typing import Any

from volery.common.userfiles import read_json
from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.api.sampling import SamplingParams, check_params

_NAMES = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Raises SetupError for a value that a request could not give."""
    if not (file := folder / "generation_config.json").exists():
        raise SetupError(f"model_sampling_defaults: {folder} has no {file.name}")
    values = read_json(file)
    defaults = {name: values[name] for name in _NAMES if values.get(name) is not None}
    try:
        check_params(SamplingParams(**defaults), vocab_size=1)
    except InvalidRequest as error:
        raise SetupError(f"{file}: {error}") from None
    return defaults
