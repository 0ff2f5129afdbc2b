# One request, three model calls: what kind of book is wanted, which titles come to mind, and how
# well each of them fits.
#
#   volery serve HuggingFaceTB/SmolLM2-135M-Instruct --pipeline examples/discover.yaml
#   volery run discover query="a detective solves a murder"
name: discover
max_batch: 4

inputs:
  query: text
  exclude: {type: texts, max_items: 1000, default: []}

catalogues:
  books: catalogue.txt

nodes:
  question:
    kind: template
    text: "A book about {query} belongs to the genre of"
    max_tokens: 256
  intent:
    kind: score
    prompt: question
    labels: [" adventure", " romance", " mystery", " horror", " fantasy", " science", " philosophy"]

  request:
    kind: template
    text: |-
      <|im_start|>user
      Name a famous{intent.label} book about this: {query}<|im_end|>
      <|im_start|>assistant
      One famous book about this is "
    max_tokens: 288
  search:
    kind: beam
    prompt: request
    catalogue: books
    exclude: exclude
    item_end: '"'
    width: 8
    steps: 128
  found:
    kind: lookup
    beam: search
    max_items: 8

  pairs:
    kind: template
    text: |
      <|im_start|>user
      A reader wants a book about this: {query}
      Is "{found.items}" such a book? Reply Yes or No.<|im_end|>
      <|im_start|>assistant
    max_tokens: 448
  fit:
    kind: score
    prompt: pairs
    labels: [Yes, No]

  blend:
    kind: sum
    weights: {fit: 2, found.scores: 1}
  best:
    kind: top_k
    scores: blend
    k: 3
    carry: {items: found.items}

outputs:
  intent: intent.label
  items: best.items
  scores: best.scores
