import json
import os
from http.client import HTTPConnection

VARYING = {"id", "created", "round", "queued_s", "timings", "worker", "cached_tokens", "message"}
HEADERS = {
    "Content-Type": "application/json",
    "Authorization": f"Bearer {os.environ['VOLERY_API_KEY']}",
    "X-Volery-Bid": "0.25",
}
GREEDY = {"model": "small", "max_tokens": 3, "temperature": 0}
HELLO = {"messages": [{"role": "user", "content": "Say hello."}]}
PAIRS = {"query": "Where do puffins nest?", "documents": ["Ice melts.", "On sea cliffs."]}


def steady(fields):
    """What varies from run to run keeps only its key, and a vector only its start."""
    fields |= {"embedding": fields["embedding"][:4]} if "embedding" in fields else {}
    return {k: None if k in VARYING and "role" not in str(x) else x for k, x in fields.items()}


def call(path, body=None):
    connection = HTTPConnection(os.environ["URL"].removeprefix("http://"))
    connection.request("POST" if body else "GET", path, body and json.dumps(body), HEADERS)
    text = (reply := connection.getresponse()).read().decode()
    if not (body or {}).get("stream"):
        return reply.status, json.loads(text, object_hook=steady)
    *events, last = (line.removeprefix("data: ") for line in text.splitlines() if line)
    return "".join(json.loads(x)["choices"][0]["delta"]["content"] for x in events), last


seen = {
    "chat": call("/v1/chat/completions", GREEDY | HELLO | {"logprobs": True}),
    "stream": call("/v1/chat/completions", GREEDY | HELLO | {"stream": True}),
    "completions": call("/v1/completions", GREEDY | {"prompt": ["One, two,", "A, B,"], "min_p": 0}),
    "refused": call("/v1/completions", {"prompt": "a", "top_p": 2}),
    "embeddings": call("/v1/embeddings", {"input": "owls"}),
    "pipeline": call("/v1/pipelines/rerank", {"inputs": PAIRS}),
    "tokenize": call("/tokenize", {"prompt": "Say hello."}),
    "detokenize": call("/detokenize", {"tokens": [504, 3575]}),
    **{path: call(path, PAIRS) for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    **{path: call(path) for path in ("/health", "/v1/models", "/v1/models/small")},
}
print(json.dumps(seen))
