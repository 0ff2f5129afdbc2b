"""A tool loop as LiteLLM's users write it, then a prompt that is too long. It prints JSON."""

import json
import sys

import litellm

litellm.telemetry, litellm.suppress_debug_info = False, True
TOOLS = [{"type": "function", "function": {"name": "now"}}]


def ask(messages, stream=False, **options):
    server = {"model": sys.argv[2], "api_base": sys.argv[1], "api_key": "none"}
    reply = litellm.completion(messages=messages, stream=stream, seed=0, **server, **options)
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0]


found = []
for stream in (False, True):
    messages = [{"role": "user", "content": "What time is it?"}]
    first = ask(messages, stream, tools=TOOLS, tool_choice=TOOLS[0])
    (call,) = first.message.tool_calls
    messages += first.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}
    second = ask(messages, stream, tools=TOOLS, max_tokens=3)
    found.append([call.function.name, call.function.arguments, second.finish_reason])
try:
    ask([{"role": "user", "content": "long " * 9999}])
except litellm.BadRequestError as error:
    found.append(type(error).__name__)
print(json.dumps(found))
