"""`min_tokens` and `bad_words`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.outputs import join_outputs
from volery.workers import Request, SamplingParams
from volery.workers.engine.sampling.bans import BadWords, Bans
from volery.workers.engine.sampling.text import TextStream

from support.engines import assert_idle, drain, eager, greedy, ids, load
from support.models import EOS, GO, OK

PIECES = [b"a", b"b", b" ", b"ab", b" a", b"ba", b"a", b"", b"\xc3", b"\xa9", b"abab", b"\xff"]


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny[1])


def by_transformers(model, prompt, **options):
    output = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12, **options)
    return output[0, len(prompt) :].tolist()


def test_end_tokens_wait_for_min_tokens_as_in_transformers(tiny, engine):
    (free,) = engine.generate([prompt := ids(9)], greedy(12))
    ends = free.token_ids[:4]
    for least in (0, 1, 5):
        params = greedy(12, min_tokens=least, stop_token_ids=ends)
        expected = by_transformers(tiny[0], prompt, min_new_tokens=least, eos_token_id=ends)
        assert engine.generate([prompt], params)[0].token_ids == expected
        assert len(expected) > least


def test_the_end_of_text_comes_right_after_min_tokens(engine):
    params = greedy(12, min_tokens=3, ignore_eos=False, logit_bias={EOS: 100, GO: 50})
    (output,) = engine.generate([ids(4)], params)
    assert (output.token_ids, output.finish_reason) == ([GO, GO, GO, EOS], "stop")


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(engine):
    params = greedy(12, min_tokens=3, stop=["g", "ogo"], logit_bias={GO: 100})
    (output,) = engine.generate([ids(4)], params)
    assert (output.text, len(output.token_ids), output.stop_string) == ("gogogo", 4, "g")
    stream = TextStream(b"", ["ab", "abc"])
    assert stream.push(b"ab", may_stop=False) + stream.push(b"d") == "abd"


def test_bad_words_are_banned_as_in_transformers(tiny, engine):
    letters = dict.fromkeys(b"abc", 30.0)
    bias = [[[x], amount] for x, amount in letters.items()]
    params, words = greedy(12, logit_bias=letters), []
    for cut in (slice(0, 2), slice(1, 4), slice(5, 7)):
        (output,) = engine.generate([prompt := ids(9)], params)
        words.append(output.text[cut])
        params = greedy(12, logit_bias=letters, bad_words=words)
        spelt = [list(word.encode()) for word in words]
        expected = by_transformers(
            tiny[0], prompt, bad_words_ids=spelt, sequence_bias=bias, eos_token_id=None
        )
        assert engine.generate([prompt], params)[0].token_ids == expected != output.token_ids


@given(
    st.lists(st.text("ab é", min_size=1, max_size=5).filter(str.strip), max_size=4),
    st.lists(st.sampled_from(range(len(PIECES))), max_size=8),
)
def test_a_token_is_banned_just_if_it_would_end_a_run_that_spells_a_word(words, output):
    bans = Bans(0, [], BadWords(words, Vocabulary(PIECES, {}, [])))
    for token in output:
        bans.record(token)
    spellings = {(space + word.lstrip()).encode() for word in words for space in ("", " ")}
    runs = [b"".join(PIECES[x] for x in output[first:]) for first in range(len(output) + 1)]
    ending = {i for i, x in enumerate(PIECES) if x and any(run + x in spellings for run in runs)}
    assert set(bans.token_ids()) == ending


def test_bans_hold_with_drafts_with_overlap_and_after_a_move(tiny, engine):
    bias = {EOS: 40, GO: 30, OK: 29}
    params = SamplingParams(
        max_tokens=40, seed=1, n=2, min_tokens=25, bad_words=["gogo", "okokok"], logit_bias=bias
    )
    expected = engine.generate([prompt := [GO, OK, GO, OK, OK] * 3], params)
    for output in expected:
        assert len(output.token_ids) == 26 and not any(x in output.text for x in params.bad_words)
    drafting = eager(load(tiny[1], speculate="suffix"))
    for other in (drafting, load(tiny[1], overlap=True)):
        assert [x.text for x in other.generate([prompt], params)] == [x.text for x in expected]
    assert drafting.usage().accepted_draft_tokens
    engine.add(Request("moved", prompt, params, resumed=[x.token_ids[:7] for x in expected]))
    rest = join_outputs(drain(engine))
    assert [x.token_ids for x in rest] == [x.token_ids[7:] for x in expected]


def test_a_grammar_goes_round_a_bad_word_or_fails_by_its_name(engine):
    params = {"ignore_eos": False, "bad_words": "owl", "logit_bias": {ord("l"): 50}}
    assert engine.generate([ids(4)], greedy(9, choice=["owl", "own"], **params))[0].text == "own"
    with pytest.raises(InvalidRequest, match="bad_words: ruled out every token"):
        engine.generate([ids(4)], greedy(9, choice=["owl"], **params))
    assert_idle(engine)


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens: is over max_tokens"),
        ({"min_tokens": 5000}, "min_tokens: 5000 cannot follow a prompt"),
        ({"min_tokens": 1, "json_object": True}, "min_tokens: cannot be combined"),
        ({"bad_words": [""]}, "bad_words: each must be"),
        ({"bad_words": [" \n"]}, "bad_words: one is nothing but"),
        ({"bad_words": ["a"] * 2049}, "bad_words: 2049 strings"),
        ({"bad_words": ["a" * 256] * 129}, "bad_words: have over"),
    ],
)
def test_refusals(engine, params, problem):
    with pytest.raises(InvalidRequest, match=problem):
        engine.generate([ids(4)], SamplingParams(**params))
