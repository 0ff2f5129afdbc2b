"""Their request bodies, with the keys of OpenAI, Cohere, vLLM and text-embeddings-inference."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from volery.router.api.http.bodies import MAX_BATCH, Bidding, Billed, Many
from volery.router.api.http.open_keys import Unsupported, never

MAX_CHUNKS = 100  # of one document

Texts = str | Many[int] | Many[str] | Many[Many[int]]
Side = Literal["left", "right", "Left", "Right"]


class Truncating(Billed):
    unsupported: ClassVar[Unsupported] = {"add_special_tokens": (True,)}

    truncate: bool | Literal["NONE", "START", "END"] | None = None
    truncation: bool | None = Field(None, description="Another name for `truncate`")
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="-1 is the model's limit")
    truncation_side: Side | None = None
    truncation_direction: Side | None = Field(None, description="Another name for that")


class Scoring(Truncating):
    unsupported = {
        **Truncating.unsupported,
        **never("top_k instruct chat_template_kwargs messages"),
        **dict.fromkeys(["activation", "normalize", "softmax"], (True,)),
    }

    use_activation: bool = Field(True, description="False gives logits")


class RerankBody(Scoring):
    """With `texts` in place of `documents`, it is answered as text-embeddings-inference would."""

    unsupported = {**Scoring.unsupported, "return_embeddings": (False,)}

    query: str
    documents: Many[str | dict[str, Any]] | None = Field(None, max_length=MAX_BATCH)
    top_n: int = Field(0, ge=0, description="0 is all")
    return_documents: bool = True
    instruction: str | None = None
    rank_fields: Many[str] = Field(default_factory=list, max_length=256)
    max_tokens_per_doc: int | None = Field(None, ge=1)
    max_chunks_per_doc: int = Field(1, ge=1, le=MAX_CHUNKS)
    texts: Many[str] | None = Field(None, max_length=MAX_BATCH)
    raw_scores: bool = False
    return_text: bool = False


class ScoreBody(Scoring):
    """One side is a text or a list of them, under either of its names."""

    text_1: str | Many[str] | None = None
    text_2: str | Many[str] | None = None
    queries: str | Many[str] | None = None
    documents: str | Many[str] | None = None
    instruction: str | None = None


class ClassifyBody(Scoring):
    input: Texts


class Embedding(Truncating):
    unsupported = {
        **Truncating.unsupported,
        **never("output_dimension messages task prompt instruction embd_normalize use_activation"),
        "endianness": ("little", "native"),
        **dict.fromkeys(["output_dtype", "embedding_type", "embed_dtype"], ("float", "float32")),
        "late_chunking": (False,),
    }

    dimensions: int | None = Field(None, ge=1)
    normalize: bool | None = None
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts")
    input_type: str | None = Field(None, description="Another name for `prompt_name`")


class EmbeddingBody(Embedding):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"


class EmbedBody(Embedding):
    inputs: Texts


class PipelineBody(Bidding):
    model_config = ConfigDict(extra="allow")  # so that an input beside `inputs` can be noticed

    inputs: dict[str, Any] = Field(default_factory=dict)
