"""An operator at the command line, and a tenant's calls."""

import json

import pytest

from volery.client import Client, VoleryError
from volery.cluster.cli import main


class Operator:
    def __init__(self, cluster, capsys):
        self.cluster, self._capsys, self.keys = cluster, capsys, {}

    def run(self, *args, command="tenants"):
        code = main([command, *map(str, args), "--address", self.cluster.address])
        out, err = self._capsys.readouterr()
        return err if code else out

    def json(self, *args):
        return json.loads(self.run(*args, "--json"))

    def prices(self, *args):
        return self.run(*args, command="prices")

    def add(self, name, *flags, balance=100):
        self.keys[name] = self.json("add", name, "--balance", balance, *flags)["api_key"]
        return Client(self.cluster.address, self.keys[name], retry_s=0)

    def balances(self):
        return {x["name"]: x["balance"] for x in self.json("list")["tenants"]}


def ask(client, prompt=(1, 2), **options):
    return lambda: client.generate(prompt, **{"max_tokens": 2, "ignore_eos": True} | options)


def failure(call):
    with pytest.raises(VoleryError) as caught:
        call()
    return str(caught.value)
