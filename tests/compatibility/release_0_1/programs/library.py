import json

from volery.workers import (
    Engine,
    EngineOptions,
    InvalidRequest,
    Pipeline,
    Request,
    SamplingParams,
    SetupError,
)

MODEL, seen = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
options = EngineOptions(device="cpu", kv_tokens=1024, max_running=8, batching="fcfs")
engine = Engine.load(MODEL, options, share=0.5)
prompt, params = [504, 3575, 282, 4649, 314], SamplingParams(max_tokens=6, temperature=0)

(output,) = engine.generate([prompt], SamplingParams(max_tokens=3, temperature=0, logprobs=2))
seen["generate"] = [output.text, output.token_ids, output.finish_reason, output.logprobs]
engine.add(Request("mine", prompt, params))
engine.add(Request("other", prompt, params))
engine.cancel("other")
seen["steps"] = []
while engine.busy:
    seen["steps"] += [(x.request_id, x.index, x.text) for x in engine.step()]
seen["running"], seen["limit"] = engine.usage().running, engine.limits.kv_tokens
try:
    engine.add(Request("empty", [], params))
except InvalidRequest as error:
    seen["refused"] = error.field
try:
    Engine.load("./absent")
except SetupError:
    seen["absent"] = True

pipeline = Pipeline.load("rerank.yaml", MODEL, options, compiled=False)
result = pipeline.run(query="Where do puffins nest?", documents=["On sea cliffs.", "Ice melts."])
seen["pipeline"] = [dict(result), sorted(result.timings), result.tokens]
print(json.dumps(seen))
