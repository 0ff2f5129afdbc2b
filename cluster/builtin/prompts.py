"""The prompts of the built-in pipelines, as the text of a template node."""

import re
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from volery.protos.api.errors import SetupError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Prompt(NamedTuple):
    text: list[str]  # parts, which are tokenised apart
    instruction: str | None = None  # the default of that placeholder, if the text has it
    add_special_tokens: bool = False


QWEN3 = Prompt(  # as Qwen3-Reranker was trained
    [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n",
        "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {documents}",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ],
    "Given a web search query, retrieve relevant passages that answer the query",
)
_QUESTION = (
    "Question: {query}\nPassage: {documents}\n"
    "Does the passage answer the question? Reply Yes or No."
)
_PAIR = {"query": "{query}", "document": "{documents}"}


def takes_pairs(tokenizer: "PreTrainedTokenizerFast") -> bool:
    """Whether the chat template is a reranker's. For sentence-transformers and vLLM, that is one
    that knows the roles `query` and `document`."""
    templates = tokenizer.chat_template or ""
    source = templates.get("default", "") if isinstance(templates, dict) else templates
    if not all(re.search(f"""["']{role}["']""", source) for role in _PAIR):
        return False
    try:
        return bool(_render(tokenizer, _PAIR))
    except SetupError:
        return False


def templated_pair(
    tokenizer: "PreTrainedTokenizerFast", instruction: str, variables: Mapping[str, Any]
) -> Prompt:
    """A system message is the instruction, if the template has a place for one."""
    plain = _render(tokenizer, _PAIR, variables)
    try:
        instructed = _render(tokenizer, {"system": "{instruction}"} | _PAIR, variables)
    except SetupError:
        return Prompt([plain])
    if instruction:
        return Prompt([instructed], instruction)
    before, _, after = instructed.partition("{instruction}")
    if own := re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", plain, re.DOTALL):
        return Prompt([instructed], own[1].replace("{{", "{").replace("}}", "}"))
    return Prompt([plain])


def pair(tokenizer: "PreTrainedTokenizerFast", opening: str, separated: bool) -> Prompt:
    """The two texts with the special tokens that the tokenizer puts around a pair, or as one."""
    query = _literal(opening) + "{query}"
    if not separated:
        return Prompt([query + "{documents}"], add_special_tokens=True)
    probe, parts = tokenizer.backend_tokenizer.encode("a", "b"), []
    for token, added, attended, second in zip(
        probe.tokens,
        probe.special_tokens_mask,
        probe.attention_mask,
        probe.sequence_ids,
        strict=True,
    ):
        part = _literal(token) if added else "{documents}" if second else query
        if attended and (added or part not in parts):  # a tokenizer's file may turn padding on
            parts.append(part)
    return Prompt(parts)


def question(tokenizer: "PreTrainedTokenizerFast") -> Prompt:
    """For an instruct model."""
    variables = {"add_generation_prompt": True, "enable_thinking": False}
    return Prompt([_render(tokenizer, {"user": _QUESTION}, variables)])


def plain_input(opening: str) -> Prompt:
    return Prompt([_literal(opening) + "{input}"], add_special_tokens=True)


def templated_input(
    tokenizer: "PreTrainedTokenizerFast", system: str, variables: Mapping[str, Any]
) -> Prompt:
    contents = ({"system": _literal(system)} if system else {}) | {"user": "{input}"}
    return Prompt([_render(tokenizer, contents, variables)])


def _render(
    tokenizer: "PreTrainedTokenizerFast",
    contents: Mapping[str, str],
    variables: Mapping[str, Any] | None = None,
) -> str:
    """The chat template's text for a message of each role. `contents` may hold placeholders."""
    if not tokenizer.chat_template:
        raise SetupError("the model has no chat template; give one, or write a pipeline file")
    marks = {role: f"mark{secrets.token_hex(8)}" for role in contents}
    messages = [{"role": role, "content": mark} for role, mark in marks.items()]
    try:
        rendered = tokenizer.apply_chat_template(
            messages, **{**(variables or {}), "tokenize": False}
        )
    except Exception as error:  # a template fails in any way on what it does not expect
        raise SetupError(
            f"the chat template fails on the roles {', '.join(contents)}: {first_line(error)}"
        ) from error
    text = _literal(str(rendered))
    for role, mark in marks.items():
        if mark not in text:
            raise SetupError(f"the chat template leaves out a message with the role {role}")
        text = text.replace(mark, contents[role])
    return text


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
