"""Reads the YAML of settings and pipelines."""

from pathlib import Path
from typing import Any

import yaml

from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError


def read_yaml(file: Path) -> dict[Any, Any]:
    return parse_yaml(read_text(file), file)


def parse_yaml(text: str, file: Path) -> dict[Any, Any]:
    """A mapping whose scalars are text or None, for a schema to give types to.

    YAML's own guesses would read `no` as false and 0100 as 64. A repeated key is an error, since
    one of its values would be lost.
    """
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{file}, line {line}: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if content is not None and not isinstance(content, dict):
        raise SetupError(f"{file} must hold `key: value` lines")
    return content or {}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """libyaml's parser if there is one: PyYAML's own refuses a tab at the end of a line."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(key.value).replace("-", "_")
            if name in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)
