"""Questions in real text. What they quote is from Python's own library and manual."""

import inspect
import json
from itertools import chain, groupby, zip_longest
from pathlib import Path
from pkgutil import resolve_name
from pydoc_data.topics import topics

from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError


def edits() -> list[str]:
    """a function of Python's library, returned whole with a small change"""
    changes = {
        "colorsys:rgb_to_hls": "Rename `maxc` to `highest` and `minc` to `lowest`",
        "base64:encode": "Add type hints to the signature",
        "statistics:median_low": "Raise ValueError in place of StatisticsError",
        "shutil:copyfileobj": "Rename `fsrc` to `source` and `fdst` to `target`",
        "fnmatch:filter": "Rename `result` to `matching`",
        "string:capwords": "Rename the function to `title_words`",
    }
    return [
        f"```python\n{inspect.getsource(resolve_name(name))}```\n"
        f"{change}. Reply with the whole function."
        for name, change in changes.items()
    ]


def quotes() -> list[str]:
    """a page of Python's manual, and a question that is answered by quoting it"""
    wanted = {
        "while": 'what "break" and "continue" do',
        "del": "deleting a name",
        "global": 'where names listed in a "global" statement must not be used',
        "truth": "when an object is considered true",
        "return": 'the "finally" clause',
        "assert": '"__debug__"',
    }
    return [
        f"{' '.join(topics[name].split())}\n\n"
        f"Quote, word for word, all that this says about {what}."
        for name, what in wanted.items()
    ]


def mt_bench(file: Path) -> list[str]:
    """The first turns of `question.jsonl`, with the categories taking turns."""
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line.strip():
                (first, *_) = (row := json.loads(line))["turns"]
                rows.append((str(row["category"]), str(first)))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SetupError(f"{file}, line {number}: not JSON with a category and turns") from None
    if not rows:
        raise SetupError(f"{file} has no questions")
    categories = ([text for _, text in own] for _, own in groupby(rows, lambda row: row[0]))
    return list(filter(None, chain.from_iterable(zip_longest(*categories))))
