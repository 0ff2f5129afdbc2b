# Qwen3-Reranker, with the prompt that it was trained on.
#
#   volery serve Qwen/Qwen3-Reranker-0.6B --pipelines-only --pipeline examples/qwen3-reranker.yaml
name: qwen3-reranker

inputs:
  query: text
  documents: {type: texts, max_items: 128}
  instruction:
    type: text
    default: Given a web search query, retrieve relevant passages that answer the query

nodes:
  pairs:
    kind: template
    text:  # three parts, tokenised apart as the model's authors do
      - "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and
        the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n"
      - "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {documents}"
      - "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    max_tokens: 8192
    max_total_tokens: 32768
    truncate: documents

  relevance:
    kind: score
    prompt: pairs
    labels: [yes, no]

outputs:
  scores: relevance
