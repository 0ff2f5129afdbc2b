"""Every model that a cluster's settings and pipelines name: fixed at one commit, and checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import torch

from volery.cluster.settings import Settings
from volery.common.hub import find_model, is_folder, pin_model
from volery.common.userfiles import blaming, read_text
from volery.protos.api.errors import SetupError
from volery.protos.api.request import Adapter
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.engine.speculation.draft_model import check_same_tokens
from volery.workers.models.adapters.files import read_adapter
from volery.workers.models.checkpoint import Checkpoint
from volery.workers.models.config import ModelConfig
from volery.workers.models.loader import check_generates, context_limit
from volery.workers.pipelines.catalogues.catalogue import CatalogueReader
from volery.workers.pipelines.nodes.heads import choose_pooling, head_labels
from volery.workers.pipelines.nodes.python import load_function
from volery.workers.pipelines.plan import check_model_fits, node_adapter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

MAX_TEMPLATE_BYTES = 1 << 20


class ClusterModels:
    """Each method raises a SetupError that names the flag or the node at fault."""

    def __init__(self, settings: Settings) -> None:
        """It reads only the models' small files."""
        self._settings = settings
        self.pins: dict[str, str] = {}  # by name; the rest are by pin
        self._checkpoints: dict[str, Checkpoint] = {}
        self._configs: dict[str, ModelConfig] = {}
        self._culprits: dict[str, str] = {}
        for name in (settings.model, *settings.roles.values()):
            self._open(name, settings.flag_of(name))
        if drafter := settings.draft_model:
            self._open(drafter, culprit := f"--speculate {drafter}: ")
            with blaming(culprit):
                check_generates((draft := self.checkpoint(drafter)).config)
                check_same_tokens(self.checkpoint(settings.model).vocabulary, draft.vocabulary)
        self.chat_template = None
        if file := settings.chat_template:
            with blaming("--chat-template: "):
                tokenizer = self.checkpoint(settings.model).tokenizer
                self.chat_template = _read_template(Path(file).expanduser(), tokenizer)
                tokenizer.chat_template = self.chat_template

    def checkpoint(self, name: str) -> Checkpoint:
        return self._checkpoints[self.pins[name]]

    def check_weights(self) -> None:
        for pin, checkpoint in self._checkpoints.items():
            with blaming(self._culprits[pin]):
                find_model(pin)
                self._configs[pin], _ = checkpoint.tensors()

    def read_adapters(self) -> dict[str, Adapter]:
        settings, adapters = self._settings, {}
        config = self._configs[self.pins[settings.model]]
        for name, source in settings.adapters.items():
            with blaming(f"--lora {name}: "):
                adapters[name] = read_adapter(source, config, settings.max_lora_rank)[0]
        return adapters

    def check_uses(self, settings: Settings, pipelines: Sequence[PipelineSpec]) -> None:
        """That each model can do what is asked of it. This pins the pipelines' models too."""
        served = self._configs[self.pins[settings.model]]
        context_limit(served, settings)
        served.check_ranks(settings.tensor_parallel)
        if not settings.pipelines_only:
            check_generates(served)
        for spec in pipelines:
            where = (
                f"--{spec.name} {name}" if (name := settings.roles.get(spec.name)) else spec.file
            )
            for key, node in spec.nodes.items():
                if isinstance(node, schema.ModelNode):
                    self._open(node.model or settings.model, f"{where}: nodes.{key}.model: ")
                    with blaming(f"{where}: nodes.{key}."):
                        self._check_node(spec, node)
                elif isinstance(node, schema.Python):
                    with blaming(f"{where}: nodes.{key}."):
                        load_function(key, spec, node)

    def _check_node(self, spec: PipelineSpec, node: schema.ModelNode) -> None:
        pin = self.pins[node.model or self._settings.model]
        config, checkpoint = self._configs[pin], self._checkpoints[pin]
        check_model_fits(spec, node, config, config.scheme.method or self._settings.quantization)
        if node.adapter:
            self.pins[node.adapter] = node_adapter(node.adapter, config)[0].source
        if isinstance(node, schema.Score):
            head_labels(node, config, checkpoint.sentence, checkpoint.tokenizer, spec)
        elif isinstance(node, schema.Embed):
            choose_pooling(node.pooling, config, checkpoint.sentence)

    def _open(self, name: str, culprit: str) -> None:
        if name in self.pins:
            return
        settings, served = self._settings, name == self._settings.model
        with blaming(culprit):
            self.pins[name] = pin = pin_model(_with_revision(settings) if served else name)
            if pin not in self._checkpoints:
                checkpoint = Checkpoint.open(
                    find_model(pin, weights=False),
                    settings.allow_unsupported,
                    settings.max_context if served else None,
                )
                self._checkpoints[pin], self._configs[pin] = checkpoint, checkpoint.config
                self._culprits[pin] = culprit


def check_catalogues(spec: PipelineSpec) -> None:
    """This also caches their tables, for the workers of this machine."""
    for name in spec.catalogues:
        CatalogueReader(spec, name, {}, torch.device("cpu")).read()


def _with_revision(settings: Settings) -> str:
    if not settings.revision:
        return settings.model
    if is_folder(settings.model):
        raise SetupError(f"--revision is for a hub model, and {settings.model} is a folder")
    if "@" in settings.model:
        raise SetupError(f"both --revision and {settings.model} give a revision; keep one")
    return f"{settings.model}@{settings.revision}"


def _read_template(file: Path, tokenizer: "PreTrainedTokenizerFast") -> str:
    if not (text := read_text(file, MAX_TEMPLATE_BYTES)).strip():
        raise SetupError(f"{file} is empty")
    try:  # only transformers has the tags and filters that templates may use
        probe = [{"role": "user", "content": "a"}]
        tokenizer.apply_chat_template(probe, chat_template=text, tokenize=False)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"{file}, line {error.lineno}: {error.message}") from error
    except (RecursionError, SyntaxError) as error:  # Jinja compiles it to Python
        raise SetupError(f"{file} is nested too deeply to compile, or calls itself") from error
    except Exception:  # it may well refuse this conversation and accept others
        pass
    return text
