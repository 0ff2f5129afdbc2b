"""generation_config.json's sampling parameters, for requests that give none."""

import json

import pytest

from volery.client import Client
from volery.protos.api.errors import SetupError
from volery.router.sampling_defaults import read_sampling_defaults

from support.chats import ASK, TAGGED, chat_tokenizer
from support.models import random_model, save
from support.servers import LocalCluster


@pytest.mark.parametrize("on", [False, True])
def test_they_apply_only_if_switched_on_and_not_given(tmp_path, on):
    save(random_model(model_type="llama"), tmp_path)
    chat_tokenizer(TAGGED).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "top_p": null}')
    with (
        LocalCluster(tmp_path, router={"model_sampling_defaults": on}) as cluster,
        Client(cluster.address) as client,
    ):

        def over_grpc(**params):
            return client.generate("hi", **params).token_ids

        def over_http(path, body, **params):
            _, reply = cluster.post(path, body | params | {"return_token_ids": True})
            return reply["choices"][0]["token_ids"]

        for ask in (
            over_grpc,
            lambda **x: over_http("/v1/completions", {"prompt": "hi"}, **x),
            lambda **x: over_http("/v1/chat/completions", ASK, **x),
        ):
            hot = {"max_tokens": 8, "seed": 1, "temperature": 50}
            greedy = ask(max_tokens=8, temperature=0)
            assert (ask(**hot) == greedy) == on
            assert ask(**hot, top_k=0) != greedy


@pytest.mark.parametrize("values", [{"top_p": 2}, {"temperature": "hot"}, {"top_k": 1.5}, None])
def test_a_bad_or_missing_file_is_refused(tmp_path, values):
    if values:
        (tmp_path / "generation_config.json").write_text(json.dumps(values))
    with pytest.raises(SetupError, match=next(iter(values or ["has no generation_config"]))):
        read_sampling_defaults(tmp_path)
