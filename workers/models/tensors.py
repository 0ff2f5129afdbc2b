"""A checkpoint's stored tensors, matched by name to those that its configuration implies."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from volery.common.hub import module_weights, weight_files
from volery.common.strictness import refuse_unless
from volery.kernels.quantised import Weight, widened
from volery.protos.api.errors import SetupError
from volery.workers.models.config import ModelConfig
from volery.workers.models.family import Family
from volery.workers.models.layers import contents
from volery.workers.models.layers.stored import Shape
from volery.workers.models.layers.token_inputs import TokenInputs
from volery.workers.models.quantised.published import join_quantised
from volery.workers.models.stored_forms import QUANTISED, Stored, fetching, join_experts

_EMBEDDING = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
# What compiling, distributed training, PEFT and the class that holds a head add to a name.
_WRAPPERS = re.compile(
    r"^(?:(?:model|language_model|module|base_model|_orig_mod)\.)+"
    r"|(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer)\."
)
OTHER_MEDIA = r"(visual|(vision|audio)_\w+|multi_modal_projector|embed_(vision|audio))\..*"
_HARMLESS = (
    r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)"  # computed at load
    r"|.*\.(_extra_state|k_scale|v_scale|kv_scale)"  # for FP8 training, or an FP8 KV cache
    r"|.*[._](input_(global_scale|scale|zero_point)|activation_scale)"  # found at run time
    r"|.*\.([qkv]_zero_point|q_scale|prob_scale|[qkv]_proj\.output_scale)"
    r"|(v_head|mtp)\..*"  # a value head for reinforcement learning; layers that draft tokens
    rf"|{OTHER_MEDIA}"
    r"|lm_head\.weight"  # beside a classifier or an embedder
)


class StoredTensors:
    """`read` is a WeightSource. Names are held as Llama's, without wrappers such as `model.`."""

    def __init__(self, folder: Path, config: ModelConfig, module: str | None = None) -> None:
        """They are the model's own, or those of one of its sentence-transformers modules."""
        self._folder, self._family = folder / (module or ""), config.family
        self._copies: dict[str, list[Stored]] = defaultdict(list)
        for file in weight_files(folder) if module is None else [module_weights(folder, module)]:
            try:
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118  # it is no dict
                        header = tensors.get_slice(name)
                        stored = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
                        self._copies[as_llamas(name, config.family)].append(stored)
            except (SafetensorError, OSError) as error:
                raise SetupError(f"{file} is damaged or incomplete: {error}") from error
        join_quantised(self._copies, config.scheme)
        join_experts(self._copies)

    def read(self, name: str, shape: Shape) -> Weight:
        return self._find(name, shape).load()

    def match(self, config: ModelConfig, allow_unsupported: bool = False) -> ModelConfig:
        """Check every tensor, and return the configuration as the tensors correct it.

        As in transformers, tied tables may be stored under either name, and are not tied if both
        are stored and differ. A model whose head is not stored can still embed.
        """
        copies, lm_head = self._copies, _LM_HEAD
        if config.tied_embeddings and lm_head in copies:
            if _EMBEDDING not in copies:
                copies[_EMBEDDING] = copies[lm_head]
            elif config.generates and not copies[lm_head][0].equals(copies[_EMBEDDING][0]):
                config = replace(config, tied_embeddings=False)
        head = _head_shapes(config)
        if head and not head.keys() & copies.keys():
            config = replace(
                config, head=None, architecture=f"{config.architecture} with no {[*head][-1]}"
            )
            head = {}

        problems, shapes = [], _body_shapes(config) | head
        for name, shape in shapes.items():
            first = self._find(name if name in head else f"model.{name}", shape)
            problems += [
                f"{first.name} in {first.file.name} and {other.name} in {other.file.name} differ"
                for other in copies[name][1:]
                if not first.equals(other)
            ]
        spare = re.compile(f"{_HARMLESS}|{self._family.spare_tensors}")
        unused = [x for x in copies if x not in shapes and not spare.fullmatch(x)]
        if config.scheme.method == "gptq":  # which gives every matrix a bias, perhaps of zeros
            with fetching() as fetch:
                biases = (x for x in unused if x.endswith(".bias"))
                zeros = {x for x in biases if not widened(fetch(copies[x][0])).any()}
            unused = [x for x in unused if x not in zeros]
        if names := [copies[name][0].name for name in unused]:
            listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
            problems.append(
                f"{self._folder} stores {listed}, which the {config.architecture} of its "
                "config.json does not use"
            )
        refuse_unless(allow_unsupported, problems)
        return config

    def _find(self, name: str, shape: Shape) -> Stored:
        if not (copies := self._copies.get(name.removeprefix("model."))):
            raise SetupError(f"the checkpoint in {self._folder} has no tensor {name}")
        stored = copies[0]
        stem = name.removeprefix("model.")
        scaled = any(stem + x in self._copies for x in ("_scale", "_scale_inv"))
        floats = "F64", "F32", "F16", "BF16", *(() if scaled else ("F8",))
        if not stored.dtype.startswith((*floats, QUANTISED)):
            raise SetupError(
                f"{stored.name} is {stored.dtype}, and config.json has no quantization_config "
                "that explains it"
            )
        if stored.shape != shape:
            raise SetupError(f"{stored.name} has shape {stored.shape}; config.json implies {shape}")
        return stored


def as_llamas(name: str, family: Family) -> str:
    name = _WRAPPERS.sub("", name)
    for own, llamas in family.renamed_tensors.items():
        name = name.replace(own, llamas)
    return name


def _body_shapes(c: ModelConfig) -> dict[str, Shape]:
    shapes = c.vocabulary.stored_shapes(c.layer.hidden)
    for number, layer in enumerate(c.layers):
        own = contents.stored_shapes(layer).items()
        shapes |= {f"layers.{number}.{name}": x for name, x in own}
    if c.layer.token_input:
        shapes |= TokenInputs.stored_shapes(c.layer, c.num_layers, c.vocab_size)
    return shapes


def _head_shapes(c: ModelConfig) -> dict[str, Shape]:
    if c.classifies:
        steps = c.classifier.stored_shapes(c.layer.hidden)
        return {name: shape for step in steps for name, shape in step.items()}
    if c.generates and not c.tied_embeddings:
        return {_LM_HEAD: (c.vocab_size, c.layer.hidden)}
    return {}
