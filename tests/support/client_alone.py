"""Uses all of the client, in an interpreter that has only it, and prints what came back as JSON.

Its arguments are a router's address and its admin key. The working folder has ca.pem, and
shop.yaml with its catalogue.
"""

import asyncio
import importlib
import json
import pkgutil
import sys

import grpc

import volery
from volery.client import AsyncClient, Client, Tls, VoleryError
from volery.protos import admin_pb2, admin_pb2_grpc

address, key = sys.argv[1:]
tls, greedy = Tls(ca="ca.pem"), {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
messages, schema = [{"role": "user", "content": "Hi"}], {"enum": ["owl"]}
seen = {}


def error_of(call, *args, **options):
    try:
        call(*args, **options)
    except VoleryError as error:
        return str(error)


async def with_asyncio():
    async with AsyncClient(address, key, tls=tls) as client:
        await client.deploy("shop.yaml", timeout=60)
        await client.upsert_items("shop", {"sku": "d", "vector": [1, 4]})
        return {
            "items": (await client.run("shop"))["items"],
            "tokens": [x async for y in client.stream([1, 2], **greedy) for x in y.token_ids],
            "chat": (await client.chat(messages, **greedy)).token_ids,
            "model": (await client.status()).model,
        }


for module in pkgutil.walk_packages(volery.__path__, "volery."):
    importlib.import_module(module.name)

with Client(address, key, tls=tls) as client:
    seen["tokens"] = client.generate([1, 2], **greedy).token_ids
    pieces = client.stream([1, 2], logprobs=2, **greedy)
    seen["logprobs"] = [[x.token_id, len(x.top)] for piece in pieces for x in piece.logprobs]
    seen["chat"] = [x for piece in client.stream_chat(messages, **greedy) for x in piece.token_ids]
    seen["json"] = json.loads(client.chat(messages, json_schema=schema, max_tokens=50).text)
    seen["inputs"] = client.deploy("shop.yaml").inputs
    client.upsert_items("shop", [{"sku": "c", "vector": [1, 3]}])
    client.delete_items("shop", ["a"])
    seen["items"] = client.run("shop")["items"]
    seen["sources"] = [
        client.replace_catalogue("shop", "goods.csv").source,
        client.reset_catalogue("shop").source,
    ]
    client.undeploy("shop")
    seen["errors"] = [error_of(client.run, "shop"), error_of(client.generate, [1], top_p=2)]
    seen["workers"] = len(client.status().workers)

with Client(address, tls=tls) as stranger:  # the key is checked before the file is parsed
    seen["errors"].append(error_of(stranger.deploy, "goods.csv"))

seen["asyncio"] = asyncio.run(with_asyncio())

with grpc.secure_channel(address, tls.credentials(), [("grpc.enable_http_proxy", 0)]) as channel:
    request, metadata = admin_pb2.ListTenantsRequest(), [("authorization", f"Bearer {key}")]
    seen["tenants"] = list(admin_pb2_grpc.AdminStub(channel).ListTenants(request, None, metadata))

print(json.dumps(seen))
