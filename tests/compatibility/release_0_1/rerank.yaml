# Scores each document against a query with a ChatML instruct model, such as SmolLM2 or Qwen2.5.
#
#   volery serve HuggingFaceTB/SmolLM2-135M-Instruct --pipeline examples/rerank.yaml
#   volery run rerank query="Where do puffins nest?" documents="On sea cliffs." documents="Ice is cold."
name: rerank

inputs:
  query: text
  documents: {type: texts, max_items: 64}

nodes:
  pairs:
    kind: template
    # The query comes first, so that all the documents share it.
    text: |
      <|im_start|>user
      Question: {query}
      Passage: {documents}
      Does the passage answer the question? Reply Yes or No.<|im_end|>
      <|im_start|>assistant
    max_tokens: 512
    truncate: documents

  relevance:
    kind: score
    prompt: pairs
    labels: [Yes, No]

outputs:
  scores: relevance  # the probability of Yes, in the order of the documents
