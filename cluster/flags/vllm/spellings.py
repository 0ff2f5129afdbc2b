"""The ways in which a command line may write a flag of vLLM's."""

from typing import NamedTuple

from volery.cluster.flags.vllm.aliases import ALIASES
from volery.cluster.flags.vllm.others import OTHERS
from volery.cluster.flags.vllm.rules import Takes

RULES = ALIASES | OTHERS
KEYS = list(RULES)
FLAGS = [f"--{name.replace('_', '-')}" for name in RULES]

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-q": "--quantization",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}


class Spelling(NamedTuple):
    name: str
    takes: Takes
    key: str = ""  # of the flag's JSON object, as in --speculative-config.method
    negated: bool = False


def find(flag: str) -> Spelling | None:
    head, dot, key = flag.partition(".")
    head, _, key = (_SHORT.get(head, head) + dot + key).partition(".")
    name = head.removeprefix("--").replace("-", "_")
    if rule := RULES.get(name):
        return Spelling(name, rule.takes, key) if rule.takes == "one" or not key else None
    if (rule := RULES.get(name := name.removeprefix("no_"))) and rule.takes == "nothing":
        return Spelling(name, rule.takes, negated=True)
    return None
