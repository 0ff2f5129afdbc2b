"""Chat in each of its three APIs, embeddings and reranking through LiteLLM. It prints JSON."""

import json
import sys

import litellm

litellm.telemetry, litellm.suppress_debug_info = False, True
url, query, *texts = sys.argv[1:]
server = {"api_base": f"{url}/v1", "api_key": "none"}
messages = [{"role": "user", "content": query}]
chat = litellm.completion("hosted_vllm/tiny", messages, **server)
response = litellm.responses(query, "openai/tiny", **server)
replies = [chat.choices[0].message.content, response.output_text]
anthropic = {"api_base": url, "api_key": "none"}
replies.append(
    litellm.completion("anthropic/tiny", messages, **anthropic).choices[0].message.content
)
chunks = litellm.completion("anthropic/tiny", messages, stream=True, **anthropic)
replies.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
vectors = litellm.embedding("hosted_vllm/embedder", texts, **server).data
results = litellm.rerank("hosted_vllm/reranker", query, texts, **server).results
ranked = [[x["index"], x["relevance_score"]] for x in results]
print(json.dumps([replies, [x["embedding"] for x in vectors], ranked]))
