"""Encoders in sentence-transformers and in OpenVINO, each in the modes that may be its best.

Every mode tokenises too, and returns a row for each text: its vector, or its logit.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from volery.common.hub import find_model

Modes = dict[str, Callable[[], NDArray[Any]]]


def library_modes(name: str, texts: list[str], query: str | None) -> tuple[Any, Modes]:
    """Also returns its model. With a `query`, that is a cross-encoder."""
    import sentence_transformers

    kind = (
        sentence_transformers.CrossEncoder if query else sentence_transformers.SentenceTransformer
    )
    model: Any = kind(str(find_model(name)), device="cpu", local_files_only=True)
    run = (
        partial(model.predict, [(query, x) for x in texts])
        if query
        else partial(model.encode, texts)
    )
    sizes = 1, 4, 8, 32
    return model, {f"sentence-transformers, {n}": partial(run, batch_size=n) for n in sizes}


def openvino_modes(library: Any, texts: list[str], query: str | None, int8: bool) -> Modes:
    """As in sentence-transformers, texts of like length share a batch."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    tokenizer, names = library.tokenizer, ("input_ids", "attention_mask", "token_type_ids")
    example = dict(tokenizer(["a", "b c"], padding=True, return_tensors="pt"))
    network = _Pooled(library[0].auto_model, pools=not query).eval()
    converted = openvino.convert_model(network, example_input=tuple(example[x] for x in names))

    def encode() -> Any:
        given = ([query] * len(texts), texts) if query else (texts,)
        return tokenizer(*given, truncation=True, max_length=library.max_seq_length)

    def batch(encoded: Any, rows: Iterable[int]) -> list[NDArray[Any]]:
        chosen = {x: [encoded[x][i] for i in rows] for x in names}
        padded = tokenizer.pad(chosen, return_tensors="np")
        return [padded[x] for x in names]

    def run(compiled: Any, streams: int, batch_size: int) -> NDArray[Any]:
        encoded = encode()
        order = np.argsort([-len(x) for x in encoded["input_ids"]])
        results: dict[int, NDArray[Any]] = {}
        queue = openvino.AsyncInferQueue(compiled, 2 * streams)

        def keep(request: Any, rows: NDArray[Any]) -> None:
            results.update(zip(rows, request.get_output_tensor().data.copy(), strict=True))

        queue.set_callback(keep)
        for rows in np.split(order, range(batch_size, len(order), batch_size)):
            queue.start_async(batch(encoded, rows), rows)
        queue.wait_all()
        return np.array([results[i] for i in range(len(texts))])

    forms = {"OpenVINO": converted}
    if int8:
        samples = [batch(encode(), [i]) for i in range(min(len(texts), 32))]
        forms = _int8_forms(converted, samples)
    modes: Modes = {}
    for name, (streams, size) in product(forms, {(torch.get_num_threads(), 1), (1, 8)}):
        settings = {"NUM_STREAMS": streams} | ({} if int8 else {"INFERENCE_PRECISION_HINT": "f32"})
        compiled = openvino.compile_model(forms[name], "CPU", settings)
        modes[f"{name}, {streams} x {size}"] = partial(run, compiled, streams, size)
    return modes


def _int8_forms(model: Any, samples: list[list[NDArray[Any]]]) -> dict[str, Any]:
    """The first rounds activations as it runs. The second is calibrated, on the very texts."""
    with redirect_stdout(sys.stderr):  # which its log holds on to
        import nncf

        return {
            "OpenVINO, int8 weights": nncf.compress_weights(model.clone()),
            "OpenVINO, calibrated int8": nncf.quantize(
                model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER
            ),
        }


class _Pooled(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, pools: bool) -> None:
        super().__init__()
        self.model, self.pools = model, pools

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        result = self.model(input_ids=ids, attention_mask=mask, token_type_ids=types)[0]
        return F.normalize((result * mask[..., None]).sum(1)) if self.pools else result[:, 0]
