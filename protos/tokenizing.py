"""A model's tokenizer in two forms, so that users' text cannot forge a special token. Internal."""

import re
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class TokenizerPair:
    """Safe to use from several threads; the batch calls let go of the GIL."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        saved = tokenizer.backend_tokenizer.to_str()
        self.marked = copy_tokenizer(saved, plain=False)  # reads special tokens' names as tokens
        self.plain = copy_tokenizer(saved, plain=True)  # reads them as text
        added = self.marked.get_added_tokens_decoder()
        self.special = {i: token.content for i, token in added.items() if token.special}
        names = sorted(self.special.values(), key=len, reverse=True)
        self.special_name = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self.longest_token = max(map(len, self.marked.get_vocab()))


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """With no BOS or other token added."""
    return [x.ids for x in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def copy_tokenizer(saved: str, plain: bool) -> Tokenizer:
    """Some tokenizer files turn truncation or padding on; a prompt must get neither."""
    copy = Tokenizer.from_str(saved)
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = plain
    return copy
