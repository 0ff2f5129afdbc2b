import asyncio
import json
import os

from volery.client import AsyncClient, Client, VoleryError

ADDRESS, KEY, seen = os.environ["ADDRESS"], os.environ["VOLERY_API_KEY"], {}
PROMPT, HELLO = "The capital of France is", [{"role": "user", "content": "Say hello."}]
GREEDY = {"max_tokens": 5, "temperature": 0}
EVERY_OPTION = {
    "max_tokens": 4,
    "temperature": 0.5,
    "top_k": 1,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 3,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "n": 2,
    "logit_bias": {7: -1},
    "logprobs": 1,
    "prompt_logprobs": 0,
    "stop": "zebra",
    "stop_token_ids": [9],
    "ignore_eos": True,
    "model": "small",
    "request_id": "mine",
    "cache_salt": "salt",
    "bid": 0.5,
    "idempotency_key": "once",
    "timeout": 120,
    "value": None,
}

with Client(ADDRESS, KEY, retry_s=5) as client:
    reply = client.generate(PROMPT, **EVERY_OPTION)
    seen["generate"] = [reply.text, reply.token_ids, reply.finish_reason, len(reply.choices)]
    seen["logprobs"] = [reply.logprobs, reply.prompt_logprobs, reply.prompt_tokens]
    seen["labels"] = [reply.model, reply.request_id, reply.charge.place, reply.charge.payment]
    seen["chat"] = client.chat(HELLO, **GREEDY).text
    seen["stream"] = "".join(x.text for x in client.stream([504, 3575, 282], **GREEDY))
    seen["stream_chat"] = "".join(x.text for x in client.stream_chat(HELLO, **GREEDY))
    seen["constrained"] = [
        client.generate(PROMPT, **GREEDY, **constraint).text
        for constraint in ({"choice": [" Paris"]}, {"regex": "a{3}"}, {"json_schema": {"const": 7}})
    ]
    seen["object"] = client.generate(PROMPT, **GREEDY, json_object=True).text[0]
    result = client.run("discover", query="a detective solves a murder", timeout=120)
    seen["run"] = [dict(result), sorted(result.timings), result.catalogues, result.tokens]
    with Client(ADDRESS, os.environ["VOLERY_ADMIN_KEY"]) as admin:
        seen["catalogue"] = vars(admin.replace_catalogue("discover", "catalogue.txt"))
    (worker,) = (status := client.status()).workers
    seen["status"] = [status.model, status.admission, status.round_size, worker.batching]
    seen["pool"] = [worker.block_size, worker.kv_blocks_total, worker.max_context]
    try:
        client.generate(PROMPT, top_p=2)
    except VoleryError as error:
        seen["refused"] = [error.code().name, error.details().split(":")[0]]
    try:
        client.generate(PROMPT, temprature=2)
    except TypeError:
        seen["misspelt"] = True


async def in_a_loop():
    async with AsyncClient(ADDRESS, api_key=KEY) as client:
        whole = await client.generate(PROMPT, **GREEDY)
        return [whole.text, "".join([x.text async for x in client.stream_chat(HELLO, **GREEDY)])]


print(json.dumps(seen | {"async": asyncio.run(in_a_loop())}))
