"""Each interface takes the sampling parameters from their declaration."""

import argparse
from dataclasses import replace

import pytest

from volery.client.requests import prompt_request
from volery.cluster.commands import query
from volery.protos.api.convert import params_from_proto
from volery.protos.api.sampling import PARAMETERS, SamplingParams
from volery.router.api.http.generation.bodies import PLAIN_PARAMETERS, CompletionBody
from volery.router.api.http.generation.params import sampling_params


def unusual(name):
    parameter = PARAMETERS[name]
    return (
        not parameter.default if parameter.kind is bool else parameter.kind(parameter.limits[1] / 2)
    )


@pytest.mark.parametrize("name", [x for x in PLAIN_PARAMETERS if not PARAMETERS[x].entry_kind])
def test_a_value_arrives_by_http_by_the_client_and_by_the_command_line(name):
    expected = SamplingParams(**{"max_tokens": 16, name: (value := unusual(name))})
    assert expected != SamplingParams(max_tokens=16)
    over_http = sampling_params(CompletionBody(prompt="a", **{name: value}), {})
    assert replace(over_http, stop=(), stop_token_ids=(), bad_words=()) == expected
    request = prompt_request("a", {"max_tokens": 16, name: value})
    assert params_from_proto(request.params) == expected

    query.register((parser := argparse.ArgumentParser()).add_subparsers())
    flag = name.replace("_", "-")
    word = f"--{'' if value else 'no-'}{flag}" if type(value) is bool else f"--{flag}={value}"
    assert getattr(parser.parse_args(["generate", word]), name) == value


def test_a_retry_looks_the_same_however_the_defaults_were_filled_in():
    over_http = sampling_params(CompletionBody(prompt="a", top_p=1, seed=0), {})
    assert over_http.given() == [("max_tokens", 16), ("seed", 0)]
