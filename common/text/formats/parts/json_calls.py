"""Reads calls that are each one JSON object: {"name": ..., "arguments": ...}."""

import json
import re

from volery.common.text.formats.parts.parser import CallParser, as_json
from volery.common.text.formats.parts.reader import Reading

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class JsonCallParser(CallParser):
    def _object(self, lead: str) -> Reading[bool]:
        """Takes a call if one comes next. Else `lead`, which was taken for its sake, is content.

        The arguments are sent as they come if the name is before them, and else when whole.
        """
        lead += yield from self._reader.run_of()
        if (yield from self._reader.peek()) != "{":
            self._say(lead)
            return False
        if (head := (yield from self._reader.match(_HEAD))) and head[1] in self._tools:
            self._begin(head[1])
            self._end((yield from self._reader.brackets(self._add)))
            yield from self._further_keys()
            return True
        parts = [head[0]] if head else []
        yield from self._reader.brackets(parts.append, depth=1 if head else 0)
        if not (taken := self._whole_call(text := "".join(parts))):
            self._say(lead + text)
        return taken

    def _further_keys(self) -> Reading[None]:
        """Those after the arguments are dropped. Models also forget the last brace."""
        yield from self._reader.run_of()
        if (yield from self._reader.peek()) in (",", "}"):
            yield from self._reader.brackets(lambda _: None, depth=1)

    def _whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            call = call["function"] if isinstance(call.get("function"), dict) else call
            # With no marker before it, an object that has a name and other keys is an answer.
            only_a_name = self.opening or call.keys() <= {"name", "type"}
            arguments = call.get("arguments", call.get("parameters", {} if only_a_name else None))
            if call["name"] not in self._tools or not isinstance(arguments, dict):
                return False
            written = as_json(arguments)
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        self._begin(call["name"])
        self._add(written)
        self._end()
        return True
