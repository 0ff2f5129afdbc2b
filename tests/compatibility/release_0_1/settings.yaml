model: HuggingFaceTB/SmolLM2-135M-Instruct
served-model-name: small
pipelines: [rerank.yaml, discover.yaml]
embedder: HuggingFaceTB/SmolLM2-135M-Instruct
ledger: ledger.db
workers: 1
kv_tokens: 4096
max-context: 2048
block_size: 8
batching: rule
admission: prefix
round_size: 64
dashboard: no
