# A pipeline that calls every graph, for models with no tokenizer.
name: every_graph
inputs:
  query: text
  documents: {type: texts, max_items: 15}
  vector: vector
catalogues:
  items: {file: items.csv, item: item, semantic_id: ids, fields: {stock: number, place: vector}}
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
  in_stock: {kind: beam, prompt: ask, width: 16, steps: 3, catalogue: items, where: stock > 0}
  near: {kind: nearest, catalogue: items, vector: vector, field: place, k: 100}
  for_experts: {kind: template, text: "{query}", max_tokens: 32}
  experts: {kind: beam, prompt: for_experts, model: experts, width: 16, steps: 4}
  for_int4: {kind: template, text: "{query}", max_tokens: 32}
  int4: {kind: score, prompt: for_int4, model: int4, label_ids: [1, 2]}
  for_fp8: {kind: template, text: "{query}", max_tokens: 32}
  fp8_weights: {kind: embed, prompt: for_fp8, model: fp8}
  for_bert: {kind: template, text: "{documents}", max_tokens: 32}
  bert: {kind: embed, prompt: for_bert, model: bert}
  bert_fp8: {kind: embed, prompt: for_bert, model: bert, pooling: cls, precision: fp8-all}
  for_modern: {kind: template, text: "{documents}", max_tokens: 32}
  modern: {kind: score, prompt: for_modern, model: modern, head: classifier}
outputs:
  best: best.scores
  last: last
  mean: mean
  free: free.scores
  held: held.scores
  in_stock: in_stock.scores
  near: near.scores
  bert: bert
  bert_fp8: bert_fp8
  modern: modern
  experts: experts.scores
  int4: int4
  fp8_weights: fp8_weights
