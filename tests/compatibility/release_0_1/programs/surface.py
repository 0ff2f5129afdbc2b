import argparse
import inspect
import json

import volery.client
import volery.workers
from volery.cluster import cli

# What is internal in these two is left out.
ONLY = {"Engine": "load add cancel step generate busy usage", "Pipeline": "load run"}
surface = {}


def note_arguments(name, function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return
    surface[name] = {
        x.name: {
            **({"place": place} if x.kind == x.POSITIONAL_OR_KEYWORD else {}),
            **({"optional": True} if x.default is not x.empty else {}),
        }
        for place, x in enumerate(parameters)
    }


def note_flags(name, parser):
    surface[name] = flags = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                note_flags(f"{name} {command}", inner)
        else:
            for flag in action.option_strings or [action.dest]:
                flags[flag] = {str(choice): True for choice in action.choices or ()}


for module in (volery.client, volery.workers):
    for name in module.__all__:
        kind, path = getattr(module, name), f"{module.__name__}.{name}"
        if name not in ONLY:
            note_arguments(path, kind)
        own = {x for base in kind.__mro__ if "volery" in base.__module__ for x in vars(base)}
        for member in ONLY.get(name, "").split() or sorted(x for x in own if x[0] != "_"):
            surface[f"{path}.{member}"] = {}
            if inspect.isroutine(method := getattr(kind, member)):
                note_arguments(f"{path}.{member}", method)


def instead_of_parsing(parser, *_):
    note_flags("volery", parser)
    print(json.dumps(surface))
    raise SystemExit


argparse.ArgumentParser.parse_args = instead_of_parsing
cli.main([])
