# Generates book titles, held to those in catalogue.txt.
#
#   volery serve HuggingFaceTB/SmolLM2-135M-Instruct --pipeline examples/recommend.yaml
#   volery run recommend query="a whale hunt"
name: recommend
max_batch: 4

inputs:
  query: text
  exclude: {type: texts, max_items: 1000, default: []}

catalogues:
  books: catalogue.txt

nodes:
  request:
    kind: template
    text: |-
      <|im_start|>user
      Name a famous book about this: {query}<|im_end|>
      <|im_start|>assistant
      One famous book about this is "
    max_tokens: 256

  search:
    kind: beam
    prompt: request
    catalogue: books
    exclude: exclude
    item_end: '"'
    width: 8
    steps: 128  # the longest title; the search stops as soon as it has its answer

  found:
    kind: lookup
    beam: search
    max_items: 8

outputs:
  items: found.items
  scores: found.scores
