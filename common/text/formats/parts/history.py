"""Rearranges a conversation for templates that do not take it as OpenAI's API gives it."""

from itertools import groupby, takewhile

from volery.common.text.formats.parts.parser import Json

_INSTRUCTING = "system", "developer"


def one_call_in_a_turn(messages: list[Json]) -> list[Json]:
    """Each call is followed by its result. The message's text goes with the first."""
    turns: list[list[Json]] = []
    unanswered: dict[str, list[Json]] = {}  # by the call's id
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            bare = {"role": message["role"], "content": ""}
            parts = [[(bare if i else message) | {"tool_calls": [x]}] for i, x in enumerate(calls)]
            turns += parts
            unanswered = {call["id"]: part for call, part in zip(calls, parts, strict=True)}
        elif message["role"] == "tool" and message.get("tool_call_id") in unanswered:
            unanswered.pop(message["tool_call_id"]).append(message)
        else:
            turns.append([message])
            unanswered = unanswered if message["role"] == "tool" else {}
    return [message for turn in turns for message in turn]


def results_in_order(messages: list[Json]) -> list[Json]:
    """Most templates write no ids, so a model pairs results with calls by their order."""
    ordered: list[Json] = []
    places: dict[str, int] = {}
    for are_results, group in groupby(messages, lambda x: x["role"] == "tool"):
        run = list(group)
        if not are_results:
            places = {x.get("id"): i for i, x in enumerate(run[-1].get("tool_calls", ()))}
        elif all(x.get("tool_call_id", "") in places for x in run):
            run.sort(key=lambda x: places[x.get("tool_call_id", "")])
        ordered += run
    return ordered


def one_system_message(messages: list[Json]) -> list[Json]:
    """The instructions at the start become one message."""
    first = list(takewhile(lambda x: x["role"] in _INSTRUCTING, messages))
    if len(first) < 2:
        return messages
    text = "\n\n".join(x["content"] for x in first)
    return [first[0] | {"content": text}, *messages[len(first) :]]


def late_instructions_as_users(messages: list[Json]) -> list[Json]:
    """Instructions after the start become the user's text, in one turn with any beside them. Moving
    them to the start would change the prefix that is cached."""
    first = len(list(takewhile(lambda x: x["role"] in _INSTRUCTING, messages)))
    kept = messages[:first]
    for has_text, group in groupby(
        messages[first:], lambda x: x["role"] in (*_INSTRUCTING, "user")
    ):
        run = list(group)
        if has_text and any(x["role"] != "user" for x in run):
            run = [{"role": "user", "content": "\n\n".join(x["content"] for x in run)}]
        kept += run
    return kept


def text_into_reasoning(messages: list[Json]) -> None:
    """For templates that have no other place for the text which came before a call."""
    for message in messages:
        if message["role"] == "assistant" and "tool_calls" in message and message["content"]:
            texts = filter(None, [message.get("reasoning_content"), message["content"]])
            message.update(reasoning_content="\n".join(texts), content="")
