"""How far FP8 moves a pipeline's scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.pipeline import Pipeline
from volery.workers.pipelines.samples import sample_inputs

_PORTS = {schema.Score: ".all", schema.Embed: "", schema.Beam: ".scores"}


def fp8_drift(
    spec: PipelineSpec, model_cache: ModelCache, inputs: Mapping[str, Any] | None = None
) -> dict[str, dict[str, float]]:
    """For each FP8 node, how its numbers differ from those in full precision, on one request.

    One node is in FP8 at a time, so that it gets the same prompts in both runs. A beam search's
    scores are compared by rank. A device with no FP8 does the same arithmetic in float32.
    """
    models = {n: x for n, x in spec.nodes.items() if isinstance(x, schema.ModelNode)}
    refs = {n: n + _PORTS[type(x)] for n, x in models.items() if x.precision != "full"}

    def run(fp8_node: str | None) -> Mapping[str, Any]:
        full = {n: replace(x, precision="full") for n, x in models.items() if n != fp8_node}
        variant = replace(spec, nodes={**spec.nodes, **full}, outputs=refs)
        pipeline = Pipeline(variant, model_cache, emulate_fp8=True)
        return pipeline.run(**inputs or sample_inputs(spec, pipeline.catalogues))

    exact, drift = run(None) if refs else {}, {}
    for node in refs:
        ours, theirs = np.ravel(run(node)[node]), np.ravel(exact[node])
        if count := min(ours.size, theirs.size):
            gaps = np.abs(ours[:count] - theirs[:count])
            drift[node] = {
                "values": count,
                "mean": gaps.mean().item(),
                "largest": gaps.max().item(),
            }
    return drift
