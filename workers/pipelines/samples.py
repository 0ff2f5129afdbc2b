"""A made-up request that fits any pipeline's inputs, for checks that need one."""

from collections.abc import Mapping
from typing import Any

from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.pipelines.catalogues.catalogue import Catalogue

_TEXTS = (
    "At what temperature does water boil?",
    "At sea level, water boils at 100 degrees Celsius.",
    "The heron stood in the shallows and waited for a fish.",
    "Steam engines drove the first railways.",
    "On a high mountain the air is thin, and a kettle boils sooner.",
    "She wrote three novels about a detective in Lisbon.",
    "Add the flour, then stir until the dough is smooth.",
    "Interest rates rose for the second time this year.",
    "Ice melts at zero degrees.",
)


def sample_inputs(spec: PipelineSpec, catalogues: Mapping[str, Catalogue]) -> dict[str, Any]:
    inputs = {}
    for name, declared in spec.inputs.items():
        item, axis, bound = spec.types[name]
        entries: list[Any] = [*_TEXTS]
        if item == "number":
            entries = [i / 8 for i in range(len(entries))]
        for reader in spec.readers(name).values():
            if (
                isinstance(reader, schema.Lookup | schema.Search)
                and reader.catalogue
                and item == "text"
            ):
                known = catalogues[reader.catalogue].table.items.values
                entries = (
                    [known[-1]] * len(entries) if isinstance(reader, schema.Lookup) else [""] * 9
                )
            if isinstance(reader, schema.Nearest) and reader.field and item == "vector":
                entries = catalogues[str(reader.catalogue)].table.cells(reader.field, [0])
        entries = [*declared.choices] or entries
        if declared.default is None or axis:
            inputs[name] = entries[1 : bound + 1] if axis else entries[0]
    return inputs
