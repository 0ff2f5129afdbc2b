import json
import os
import subprocess


def volery(words, *more):
    command = ["volery", *words.split(), *more, "--address", os.environ["ADDRESS"]]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def keys(value):
    """JSON with no values: a list is known by its first entry."""
    if isinstance(value, dict):
        return {key: keys(inner) for key, inner in value.items()}
    return list(map(keys, value[:1])) if isinstance(value, list) else None


def shape(words, *more):
    return keys(json.loads(volery(words, *more, "--json")))


GREEDY = "--max-tokens 3 --temperature 0"
statement = json.loads(volery("tenants statement acme --until 2026-02-01 --json"))
seen = {
    "text": volery(f"generate {GREEDY} --stop zebra --logit-bias 7=-1 --ignore-eos", "One, two,"),
    "chat": volery(f"chat {GREEDY} --system Answer. --n 2", "Say hello."),
    "generate": shape(f"generate {GREEDY} --logprobs 1 --bid 0.1", "One, two,"),
    "run": shape("run rerank query=owls documents=One documents=Two"),
    "catalogue": shape("catalogue discover catalogue.txt"),
    "status": shape("status"),
    "tenants": shape("tenants list"),
    "stored": statement,
}
print(json.dumps(seen))
