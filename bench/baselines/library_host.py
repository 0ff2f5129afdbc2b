"""Runs workloads on an inference library, in that library's own Python. It imports no Volery.

Usage: library_host.py LIBRARY MODEL_FOLDER WORK_FOLDER exact|int8 THREADS

It converts the model and writes a line of JSON that lists its modes. After that, each line that it
reads is [mode, method, fields], and it writes the answers' tokens.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

Tokens = list[list[int]]
Groups = list[tuple[list[int], list[int]]]  # each shared prefix, with the numbers of its prompts

KV_TOKENS = 16384  # room for any workload
_BATCH = 16  # of 8, 16 and 32, this was the fastest on `chat`
_NO_TELEMETRY = "import sys; sys.modules['openvino_telemetry'] = None"


class OpenVino:
    """GenAI's continuous batching, with prefix caching."""

    def __init__(self, folder: Path, step_tokens: int, properties: dict[str, Any]) -> None:
        import openvino_genai

        scheduling = openvino_genai.SchedulerConfig()
        scheduling.num_kv_blocks = KV_TOKENS // 32  # a CPU's blocks have 32 tokens
        scheduling.enable_prefix_caching = scheduling.dynamic_split_fuse = True
        scheduling.max_num_batched_tokens = step_tokens
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(
            folder, scheduling, "CPU", properties
        )

    @classmethod
    def modes(cls, model: Path, folder: Path, int8: bool, threads: int) -> dict[str, Any]:
        export = f"{_NO_TELEMETRY}; from optimum.commands.optimum_cli import main; main()"
        flags = "--task", "text-generation-with-past", "--weight-format", "int8" if int8 else "fp16"
        command = sys.executable, "-c", export, "export", "openvino", "--model", model
        subprocess.run([*command, *flags, folder], check=True)
        exec(_NO_TELEMETRY)
        arithmetic: dict[str, dict[str, Any]] = {
            "float32": {
                "INFERENCE_PRECISION_HINT": "f32",
                "KV_CACHE_PRECISION": "f16",
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            }
        }
        if int8:
            arithmetic["its defaults"] = {}  # which round activations and the KV
        return {
            f"{name}, {tokens} a step": cls(
                folder, tokens, arithmetic[name] | {"INFERENCE_NUM_THREADS": threads}
            )
            for name, tokens in product(arithmetic, (256, 1024))
        }

    def generate(self, prompts: Tokens, lengths: list[int], groups: Groups) -> Tokens:
        """Requests that arrive together share nothing, so their prefixes go first."""
        if prefixes := [prefix for prefix, _ in groups if prefix]:
            self._run(prefixes, [1] * len(prefixes))
        return [answers[0] for answers in self._run(prompts, lengths)]

    def rank(self, prefix: list[int], candidates: Tokens, labels: int) -> Tokens:
        """It gives no logits, so these are the best tokens of all, and not the best labels."""
        prompts = [prefix + candidate for candidate in candidates]
        return self.generate(prompts, [1] * len(prompts), [(prefix, [])])

    def search(self, prompt: list[int], width: int, steps: int) -> Tokens:
        return self._run([prompt], [steps], num_beams=width, num_return_sequences=width)[0]

    def _run(self, prompts: Tokens, lengths: list[int], **options: int) -> list[Tokens]:
        import numpy as np
        import openvino
        from openvino_genai import GenerationConfig

        results = self._pipeline.generate(
            [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts],
            [GenerationConfig(max_new_tokens=n, ignore_eos=True, **options) for n in lengths],
        )
        return [result.m_generation_ids for result in results]


class CTranslate2:
    """Static batches. A shared prefix is its `static_prompt`, which is computed once."""

    def __init__(self, folder: Path, compute_type: str, batches: int, threads: int) -> None:
        """So many `batches` run at once, each on so many `threads`."""
        import ctranslate2

        self._names = json.loads((folder / "vocabulary.json").read_bytes())
        self._generator = ctranslate2.Generator(
            str(folder), compute_type=compute_type, inter_threads=batches, intra_threads=threads
        )

    @classmethod
    def modes(cls, model: Path, folder: Path, int8: bool, threads: int) -> dict[str, Any]:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(model)).convert(str(folder), force=True)
        compute_type = "int8" if int8 else "float32"
        return {
            compute_type: cls(folder, compute_type, 1, threads),
            f"{compute_type}, a batch a thread": cls(folder, compute_type, threads, 1),
        }

    def generate(self, prompts: Tokens, lengths: list[int], groups: Groups) -> Tokens:
        answers: dict[int, list[int]] = {}

        def answer(prefix: list[int], members: list[int]) -> None:
            own = [prompts[i][len(prefix) :] for i in members]
            batch = self._generate_group(prefix, own, [lengths[i] for i in members])
            answers.update(zip(members, batch, strict=True))

        with ThreadPoolExecutor(len(groups)) as threads:
            list(threads.map(answer, *zip(*groups, strict=True)))
        return [answers[i] for i in range(len(prompts))]

    def rank(self, prefix: list[int], candidates: Tokens, labels: int) -> Tokens:
        import numpy as np

        results = self._run(prefix, candidates, max_length=1, return_logits_vocab=True)
        return [[int(np.asarray(x.logits[0][0])[:labels].argmax())] for x in results]

    def search(self, prompt: list[int], width: int, steps: int) -> Tokens:
        (result,) = self._run([], [prompt], max_length=steps, beam_size=width, num_hypotheses=width)
        return result.sequences_ids

    def _generate_group(self, prefix: list[int], prompts: Tokens, lengths: list[int]) -> Tokens:
        """What a prompt has beyond its batch's shortest is fed a token a step. So there are several
        batches, which CTranslate2 fills with prompts of like length."""
        left = list(lengths)

        def has_ended(step: Any) -> bool:
            left[step.batch_id] -= 1
            return not left[step.batch_id]

        results = self._run(
            prefix, prompts, max_length=max(lengths), max_batch_size=_BATCH, callback=has_ended
        )
        return [x.sequences_ids[0] for x in results]

    def _run(self, prefix: list[int], prompts: Tokens, **options: Any) -> list[Any]:
        return self._generator.generate_batch(
            [[self._names[x] for x in prompt] for prompt in prompts],
            static_prompt=[self._names[x] for x in prefix] or None,
            cache_static_prompt=False,
            include_prompt_in_result=False,
            end_token=[],
            **options,
        )


LIBRARIES: dict[str, type[OpenVino | CTranslate2]] = {
    "openvino": OpenVino,
    "ctranslate2": CTranslate2,
}


def main(library: str, model: str, folder: str, weights: str, threads: str) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)  # the libraries print
        modes = LIBRARIES[library].modes(Path(model), Path(folder), weights == "int8", int(threads))
        print(json.dumps(list(modes)), file=replies)
        for line in sys.stdin:
            mode, method, fields = json.loads(line)
            print(json.dumps(getattr(modes[mode], method)(**fields)), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
