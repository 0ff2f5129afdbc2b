"""The pipelines that a reranker, an embedder or a classifier gets without a pipeline file."""
