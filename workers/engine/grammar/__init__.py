"""Structured output, which llguidance follows. A request's constraints become one grammar, with the
reasoning block and tool calls in it, so a choice's whole state follows from its tokens.

llguidance is native code, and users write its input. So a new grammar is first tried in another
process (trial.py), and what it costs after that is metered (matcher.py).
"""

from volery.workers.engine.grammar.compiler import Grammars, is_constrained
from volery.workers.engine.grammar.matcher import Matcher

__all__ = ["Grammars", "Matcher", "is_constrained"]
