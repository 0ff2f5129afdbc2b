"""What the nodes that search a catalogue have in common: `where` and `exclude`."""

import numpy as np
from numpy.typing import NDArray

from volery.protos.pipeline import schema
from volery.protos.pipeline.expression import parse_expression
from volery.workers.pipelines.catalogues.table import Table
from volery.workers.pipelines.catalogues.vectors import Vectors
from volery.workers.pipelines.evaluate import evaluate, holds
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Node


def allowed_rows(node: Node, search: schema.Search, job: Job) -> NDArray[np.bool_] | None:
    """None if there is nothing to leave out."""
    if not search.catalogue:
        return None
    table, allowed = job.catalogues[search.catalogue].table, None
    if search.where:
        values = {name: x for name, x in table.fields.items() if not isinstance(x, Vectors)}
        values[node.spec.catalogues[search.catalogue].item] = table.items
        values |= node.columns(job, search.where_refs)
        allowed = holds(evaluate(parse_expression(search.where), values, len(table)))
    if search.exclude and (items := node.entries(job, search.exclude)):
        allowed = table.without(items) if allowed is None else allowed & table.without(items)
    return allowed


def give_rows(node: Node, job: Job, table: Table, rows: list[int]) -> None:
    """Fills the port `items`, and those of the fields that something uses."""
    many = node.is_list(f"{node.name}.items")
    job.give(f"{node.name}.items", table.cells(None, rows), many)
    for field in table.fields:
        if node.spec.is_used(port := f"{node.name}.{field}"):
            job.give(port, table.cells(field, rows), many)
