"""Opens a checkpoint, and checks all of it that can change an answer, without loading weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import normalizers

from volery.common.sentence_model import SentenceModel, read_sentence_model
from volery.common.strictness import refuse_unless, unsupported_options
from volery.common.text.tokenizer import load_tokenizer
from volery.common.text.vocabulary import Vocabulary
from volery.common.userfiles import read_json
from volery.workers.models.config import ModelConfig, read_config
from volery.workers.models.tensors import StoredTensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_DEFINING_FILES = "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    folder: Path
    config: ModelConfig
    tokenizer: "PreTrainedTokenizerFast"
    vocabulary: Vocabulary
    sentence: SentenceModel
    allow_unsupported: bool

    @classmethod
    def open(
        cls, folder: Path, allow_unsupported: bool = False, max_context: int | None = None
    ) -> "Checkpoint":
        """It reads only the small files. Raises SetupError."""
        adapters = [name for name in _ADAPTER_FILES if (folder / name).exists()]
        refuse_unless(
            allow_unsupported,
            [
                f"{folder} has an adapter ({name}), which is not applied: merge it into the "
                "weights, or give it with --lora from a folder of its own"
                for name in adapters[:1]
            ],
        )
        config = read_config(folder, allow_unsupported, max_context)
        sentence = read_sentence_model(folder)
        problems = list(sentence.unsupported)
        if (file := folder / "tokenizer_config.json").exists():
            problems += unsupported_options(file.name, read_json(file), {"auto_map": ()})
        refuse_unless(allow_unsupported, problems)

        tokenizer = load_tokenizer(folder)
        limit = tokenizer.model_max_length  # where newer releases of sentence-transformers keep it
        if (sentence.has_modules or not config.causal) and type(limit) is int and limit > 0:
            sentence = replace(sentence, max_tokens=sentence.max_tokens or limit)
        if sentence.lowercases:
            backend = tokenizer.backend_tokenizer
            steps = filter(None, [normalizers.Lowercase(), backend.normalizer])
            backend.normalizer = normalizers.Sequence(list(steps))
        if (eos := tokenizer.eos_token_id) is not None and eos < config.vocab_size:
            config = replace(config, eos_ids=config.eos_ids | {eos})
        if config.causal:
            vocabulary = Vocabulary.of(tokenizer, config.vocab_size)
        else:
            vocabulary = Vocabulary.without_text(config.vocab_size)
        if config.generates:
            _suppress(vocabulary, config, allow_unsupported)
        return cls(folder, config, tokenizer, vocabulary, sentence, allow_unsupported)

    def fingerprint(self) -> str:
        """It changes when one of the files does."""
        found = (x for depth in ("*", "*/*") for x in self.folder.glob(depth) if x.is_file())
        files = sorted(x for x in found if x.suffix == ".safetensors" or x.name in _DEFINING_FILES)
        return repr([self.sentence, *((x, x.stat().st_size, x.stat().st_mtime_ns) for x in files)])

    def tensors(self) -> tuple[ModelConfig, StoredTensors]:
        """Check the weights' files too. They may correct the configuration."""
        tensors = StoredTensors(self.folder, self.config)
        return tensors.match(self.config, self.allow_unsupported), tensors


def _suppress(vocabulary: Vocabulary, config: ModelConfig, allow_unsupported: bool) -> None:
    """Gemma 4 bans its markers of images and audio. A grammar may need any other token."""
    needed = {x for x in config.suppressed_ids if vocabulary.pieces[x] or x in config.eos_ids}
    if needed:
        problem = f"suppress_tokens has {min(needed)}, which is text or ends it"
        refuse_unless(allow_unsupported, [f"generation_config.json: {problem}"])
    vocabulary.spare_ids += sorted(config.suppressed_ids - needed)
