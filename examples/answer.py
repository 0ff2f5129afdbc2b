"""Answers a question from the passages that search.yaml finds, with the cluster's chat model.

Usage: python examples/answer.py QUESTION [ADDRESS]
"""

import sys

from volery.client import Client


def answer(client: Client, question: str) -> str:
    found = client.run("search", question=question)
    passages = "\n".join(found["passages"])
    prompt = f"{passages}\n\nAnswer in one sentence, from the passages above: {question}"
    reply = client.chat([{"role": "user", "content": prompt}], temperature=0, max_tokens=64)
    return f"{reply.text}\n(from {', '.join(found['ids'])})"


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with Client(*sys.argv[2:]) as connection:
        print(answer(connection, sys.argv[1]))
