# A pipeline that calls every graph, for a model with no tokenizer.
name: every_graph
inputs:
  query: text
  documents: {type: texts, max_items: 15}
catalogues:
  items: {file: items.csv, item: item, semantic_id: ids}
nodes:
  pairs: {kind: template, text: "{query}{documents}", max_tokens: 32}
  score: {kind: score, prompt: pairs, label_ids: [1, 2]}
  fp8: {kind: score, prompt: pairs, label_ids: [1, 2], precision: fp8}
  fp8_all: {kind: score, prompt: pairs, label_ids: [1, 2], precision: fp8-all}
  last: {kind: embed, prompt: pairs}
  mean: {kind: embed, prompt: pairs, pooling: mean}
  blend: {kind: sum, weights: {score: 1, fp8: 1, fp8_all: 1}}
  best: {kind: top_k, scores: blend, k: 3}
  ask: {kind: template, text: "{query}", max_tokens: 32}
  free: {kind: beam, prompt: ask, width: 16, steps: 4}
  held: {kind: beam, prompt: ask, width: 256, steps: 3, catalogue: items, precision: fp8-all}
outputs: {best: best.scores, last: last, mean: mean, free: free.scores, held: held.scores}
