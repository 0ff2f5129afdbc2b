"""The cluster that is tried. Its model has a real tokenizer and hardly any weights, so that a
stream's pauses are the router's doing."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from volery.common.hub import find_model
from volery.common.text.tokenizer import load_tokenizer

CONTEXT = 32_768
MAX_ITEMS = 2048
TENANTS = 4  # a crowd has several, or it would meet one tenant's share before any other limit

_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Call with <tool_call>.{% endif %}{{ note }}"
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
)
_PIPELINE = {
    "name": "search",
    "inputs": {"query": "text", "exclude": {"type": "texts", "max_items": MAX_ITEMS}},
    "catalogues": {"items": "items.txt"},
    "nodes": {
        "prompt": {"kind": "template", "text": "{query}", "max_tokens": 1024},
        "beams": {"kind": "beam", "prompt": "prompt", "catalogue": "items", "exclude": "exclude"}
        | {"width": 4, "steps": 16},
        "found": {"kind": "lookup", "beam": "beams", "max_items": 4},
    },
    "outputs": {"items": "found.items"},
}


def small_cluster(model: str, folder: Path) -> dict[str, Any]:
    """Writes its files into `folder`, and returns its settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(_save_model, model, folder).result()
    (folder / "items.txt").write_text("owl\nwren\n")
    (folder / "search.yaml").write_text(json.dumps(_PIPELINE))
    return {
        **dict.fromkeys(["model", "reranker", "embedder"], str(folder)),
        "rerank_prompt": "pair",
        "pipelines": [str(folder / "search.yaml")],
        "compile": "off",
        "workers": 1,
        "cpus_per_worker": 1,
        "kv_tokens": 8 * CONTEXT,
        "max_step_tokens": 128,
        "max_queue": 1 << 17,  # or one worker's queue would be full before the router is
        "dashboard": False,
    }


def _save_model(model: str, folder: Path) -> None:
    """In a process of its own, as the benchmark may share a memory limit with the cluster."""
    import torch

    from volery.bench.workloads.models import TINY, random_peer

    tokenizer = load_tokenizer(find_model(model, weights=False))
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    shape = TINY | {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT}
    random_peer(shape | {"num_hidden_layers": 1}, torch.device("cpu")).save_pretrained(folder)
