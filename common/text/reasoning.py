"""Finds a reply's reasoning as it streams."""

from volery.common.text.formats import END_THINK, THINK, unfinished_marker


class ReasoningSplitter:
    """Parts a reply into its opening <think> block and the rest, without the line breaks around the
    markers. Whatever way the text is cut, the parts join to the same two texts."""

    def __init__(self, begun: bool) -> None:
        self._inside, self._done = begun, False
        self._at_start = begun  # of a part, where line breaks are dropped
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that can be sent now."""
        text, self._held, reasoning = self._held + text, "", ""
        if not (self._inside or self._done):
            if (opening := text.lstrip()).startswith(THINK):
                text, self._inside, self._at_start = opening[len(THINK) :], True, True
            elif THINK.startswith(opening) and not last:
                self._held = text
                return "", ""
            else:
                self._done = True
        if not self._done:
            reasoning, closed, text = self._trimmed(text).partition(END_THINK)
            if not closed:
                end = len(reasoning) if last else unfinished_marker(reasoning, END_THINK)
                safe = reasoning[:end].rstrip("\n")
                self._held = reasoning[len(safe) :]
                return safe, ""
            self._done = self._at_start = True
        return reasoning.rstrip("\n"), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._at_start:
            self._at_start = not (text := text.lstrip("\n"))
        return text
