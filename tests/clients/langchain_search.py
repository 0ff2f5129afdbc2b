"""Chat, embeddings and reranking through LangChain. It prints JSON."""

import json
import sys

from langchain_cohere import CohereRerank
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, query, *texts = sys.argv[1:]
server = {"base_url": f"{url}/v1", "api_key": "none"}
replies = []
for use_responses_api in (False, True):
    chat = ChatOpenAI(model="tiny", use_responses_api=use_responses_api, **server)
    replies += chat.invoke(query).text, "".join(chunk.text for chunk in chat.stream(query))
# Or it would send the ids of OpenAI's tokenizer in place of the texts.
embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **server)
reranker = CohereRerank(model="reranker", base_url=url, cohere_api_key="none")
ranked = [[x["index"], x["relevance_score"]] for x in reranker.rerank(texts, query)]
print(json.dumps([replies, embeddings.embed_documents(texts), ranked]))
