"""What a checkpoint is for, by its small files."""

import re
from pathlib import Path
from typing import Literal

from volery.cluster.builtin import prompts
from volery.common.hub import find_model, is_folder
from volery.common.userfiles import read_json
from volery.protos.api.errors import SetupError
from volery.workers.models.checkpoint import Checkpoint

Task = Literal["generate", "rerank", "embed", "classify"]


class Source:
    def __init__(self, name: str, checkpoint: Checkpoint | None = None) -> None:
        checkpoint = checkpoint or Checkpoint.open(find_model(name, weights=False))
        self.name, self.config = name, checkpoint.config
        self.sentence, self.tokenizer = checkpoint.sentence, checkpoint.tokenizer
        self.values = read_json(checkpoint.folder / "config.json")
        self.last_name = Path(name if is_folder(name) else name.partition("@")[0]).name.lower()

    @property
    def is_qwen3_reranker(self) -> bool:
        """Its first release has no file that tells it from a chat model, only this exact name."""
        released = re.fullmatch(r"qwen3-reranker-[\d.]+b(-seq-cls)?", self.last_name)
        return bool(released) and self.values.get("model_type") == "qwen3"


def task_of(model: Source, role_is_given: bool = False) -> Task:
    """What a checkpoint is for, by its files. A name that suggests otherwise only makes it ask,
    unless a setting has given the model a role already."""
    if model.config.classifies and len(model.config.labels) > 2:
        return "classify"
    if model.config.classifies or model.sentence.cross_encoder:
        return "rerank"
    if model.sentence.pooling_mode or not model.config.generates:
        return "embed"
    if model.is_qwen3_reranker or prompts.takes_pairs(model.tokenizer):
        return "rerank"
    if not role_is_given and (hint := re.search("rerank|embed", model.last_name)):
        raise SetupError(
            f"the files of {model.name} are those of a model that generates, but its name suggests "
            f"otherwise: give --task {hint[0]} or --task generate"
        )
    return "generate"
