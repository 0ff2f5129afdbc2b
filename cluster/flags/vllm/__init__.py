"""The flags of `vllm serve`, which are the keys of its config file too."""

from volery.cluster.flags.vllm.spellings import FLAGS, KEYS, Spelling, find
from volery.cluster.flags.vllm.translation import PAGE, translate

__all__ = ["FLAGS", "KEYS", "PAGE", "Spelling", "find", "translate"]
