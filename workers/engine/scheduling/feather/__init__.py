"""Feather (Rathi, Preeti and Vutukuru, arXiv 2605.06046): batches that share a prefix.

tree.py finds the waiting request that adds the least to the batch, stopping.py decides whether to
add it, and queue.py puts the two together under a bound on waiting.
"""
