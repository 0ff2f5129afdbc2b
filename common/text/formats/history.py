"""Rearranges earlier calls for templates that do not take them as OpenAI's API gives them."""

from volery.common.text.formats.parser import Json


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
