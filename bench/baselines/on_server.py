"""Runs workloads on another server through its OpenAI-compatible API, in its fastest ways."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from volery.bench.workloads.synthetic import LABELS, BeamSearch, Generation, Ranking, Workload
from volery.client.proxies import is_local
from volery.protos.api.errors import SetupError

Answer = list[int] | str  # text, from a server that does not give its tokens

_TIMEOUT_S = 900


class Server:
    def __init__(self, name: str, url: str) -> None:
        self._name, self._url = name, url.rstrip("/").removesuffix("/v1")
        self._opener = build_opener(ProxyHandler({} if is_local(url) else None))
        self._model = self._call("/v1/models")["data"][0]["id"]
        try:
            self._slots: int = self._call("/props")["total_slots"]
        except (SetupError, KeyError):
            self._slots = 0  # it is not llama-server

    def modes(self, work: Workload) -> dict[str, Callable[[], list[Answer]]]:
        """A shared prefix is computed first, for the server's cache. llama-server shares none among
        its slots, so there it is copied to each, which needs --slot-save-path and -np 32."""
        options: dict[str, Any] = {"ignore_eos": True}
        if isinstance(work, BeamSearch):
            return {}
        if isinstance(work, Ranking):
            prompts = [work.prefix + candidate for candidate in work.candidates]
            work = Generation(prompts, [1] * len(prompts), len(work.prefix))
            options = {"logit_bias": dict.fromkeys(map(str, LABELS), 100)}
        by_hand = bool(work.shared_tokens) and self._slots >= len(work.prompts)
        way = ", shared by hand" if by_hand else ", prefixes first" * bool(work.shared_tokens)
        return {self._name + way: partial(self._generate, work, options, by_hand)}

    def _generate(self, work: Generation, options: dict[str, Any], by_hand: bool) -> list[Answer]:
        for prefix, members in work.groups().items() if work.shared_tokens else ():
            self._complete(list(prefix), 1, {"id_slot": members[0]} if by_hand else {})
            if by_hand:
                self._copy_slot(members[0], members[1:])

        def ask(i: int) -> Answer:
            own = options | ({"id_slot": i} if by_hand else {})
            return self._complete(work.prompts[i], work.output_lengths[i], own)

        with ThreadPoolExecutor(len(work.prompts)) as threads:
            return list(threads.map(ask, range(len(work.prompts))))

    def _copy_slot(self, source: int, targets: Iterable[int]) -> None:
        self._call(f"/slots/{source}?action=save", {"filename": "volery-bench"})
        for slot in targets:
            self._call(f"/slots/{slot}?action=restore", {"filename": "volery-bench"})

    def _complete(self, prompt: list[int], tokens: int, options: dict[str, Any]) -> Answer:
        body = {"prompt": prompt, "temperature": 0} | options
        if self._slots:  # its own route gives the tokens
            body |= {"n_predict": tokens, "return_tokens": True, "samplers": ["top_k"], "top_k": 1}
            return self._call("/completion", body)["tokens"]
        body |= {"model": self._model, "max_tokens": tokens, "return_token_ids": True}
        choice = self._call("/v1/completions", body)["choices"][0]
        return choice.get("token_ids") or choice["text"]

    def _call(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(self._url + path, data, {"Content-Type": "application/json"})
            with self._opener.open(request, timeout=_TIMEOUT_S) as reply:
                return json.load(reply)
        except (OSError, ValueError) as error:
            detail = (
                error.read(300).decode(errors="replace") if isinstance(error, HTTPError) else ""
            )
            raise SetupError(f"peer {self._name}, {self._url}{path}: {error} {detail}") from error
