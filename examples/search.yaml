# Embeds a question, retrieves passages and reranks them, in one request.
#
#   volery serve HuggingFaceTB/SmolLM2-135M-Instruct --pipeline examples/search.yaml
#   volery run search question="Where do puffins nest?" topics=birds
#   python examples/answer.py "Where do puffins nest?"
name: search

inputs:
  question: text
  topics: {type: texts, max_items: 16, default: [""]}    # "" stands for any

catalogues:
  passages:
    file: passages.csv
    item: id
    fields: {topic: text, text: text}

nodes:
  ask:
    kind: template
    text: "{question}"
    max_tokens: 256
    truncate: question
  meaning:
    kind: embed
    prompt: ask
    model: sentence-transformers/all-MiniLM-L6-v2
  found:                  # the same model embeds each passage, once
    kind: nearest
    vector: meaning
    catalogue: passages
    text: "{text}"
    where: "'' in topics or topic in topics"
    k: 10
  pairs:
    kind: template
    text: "{question}[SEP]{found.text}"
    max_tokens: 512
    truncate: [question, found.text]
  relevance:
    kind: score
    prompt: pairs
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    head: classifier
    output: logit
  best:
    kind: top_k
    scores: relevance
    k: 3
    carry: {ids: found.items, texts: found.text}

outputs:
  ids: best.ids
  passages: best.texts
  scores: best.scores
