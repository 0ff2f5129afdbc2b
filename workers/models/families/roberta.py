"""RoBERTa and XLM-RoBERTa: a BERT whose positions count from the padding token's id."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.common.heads import HeadSpec, HeadStep
from volery.protos.api.errors import SetupError
from volery.workers.models.families.bert import Bert
from volery.workers.models.layers.spec import VocabularySpec


class Roberta(Bert):
    model_type, name = "roberta", "Roberta"
    own_keys = Bert.own_keys | {"pad_token_id": (0, 1 << 22)}
    renamed_tensors = {"roberta.": "", **Bert.renamed_tensors}

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        if config.pad_token_id is None:
            raise SetupError("config.json: pad_token_id is null, and positions count from it")
        return replace(super().vocabulary(config), padding_position=config.pad_token_id)

    def classifier(self, config: PreTrainedConfig) -> HeadSpec:
        dense = HeadStep("linear", "classifier.dense", config.hidden_size, bias=True)
        scores = HeadStep("linear", "classifier.out_proj", config.num_labels or 0, bias=True)
        return HeadSpec("cls", (dense, HeadStep("tanh"), scores))


class XlmRoberta(Roberta):
    model_type, name = "xlm-roberta", "XLMRoberta"
