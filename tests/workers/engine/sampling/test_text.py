"""Text and stopping, through models that emit chosen tokens."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from volery.common.text.vocabulary import Vocabulary
from volery.workers import Request, SetupError
from volery.workers.engine.sampling.text import TextStream

from support.engines import drain, greedy, load
from support.models import EN, EOS, GO, OK, save, scripted_model

OWL = "🦉".encode()


@pytest.fixture
def play(tmp_path):
    """Streams a script after a prompt, and returns the pieces and the finish reason."""

    def run(prompt, script, eos=None, **params):
        save(scripted_model([prompt[-1], *script]), tmp_path)
        if eos:
            (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": eos}))
        engine = load(tmp_path)
        params = greedy(**{"max_tokens": len(script), "ignore_eos": False} | params)
        engine.add(Request("streamed", list(prompt), params))
        outputs = drain(engine)
        (whole,) = engine.generate([list(prompt)], params)
        assert "".join(output.text for output in outputs) == whole.text
        assert whole.token_ids == list(script[: len(outputs)])
        return [output.text for output in outputs], outputs[-1].finish_reason

    return run


def test_unfinished_characters_are_held_back(play):
    pieces, _ = play(b">", "né🦉好".encode())
    assert pieces == ["n", "", "é", "", "", "", "🦉", "", "", "好"]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(play):
    assert play(b"tea " + OWL[:2], OWL[2:] + b"!")[0] == ["", "🦉", "!"]
    assert play(b"tea " + OWL[:2], b"no")[0] == ["n", "o"]


def test_invalid_bytes_become_the_replacement_character(play):
    assert play(b">", [OK, 0xFF, GO])[0] == ["ok", "\ufffd", "go"]
    assert play(b">", [OK, *OWL], max_tokens=3) == (["ok", "", "\ufffd"], "length")


def test_the_start_of_a_stop_string_is_held_until_it_is_settled(play):
    script = [GO, EN, *b"D!x"]
    assert play(b">", script, stop=["END!"]) == (["go", " ", "", ""], "stop")
    assert play(b">", script, stop="END!", max_tokens=3) == (["go", " ", "END"], "length")
    assert play(b">", script, stop=["END?"]) == (["go", " ", "", "END!", "x"], "length")


def test_a_stop_string_is_not_looked_for_in_the_prompt(play):
    assert play(b"ab", b"cd", stop=["bc", "a"]) == (["c", "d"], "length")


def test_every_listed_end_of_text_id_stops_unless_ignored(play):
    for end in (5, 9, EOS):
        assert play(b">", [GO, OK, end, *b"x"], eos=[5, 9]) == (["go", "ok", ""], "stop")
    assert play(b">", [5, 9, EOS, GO], eos=[5, 9], ignore_eos=True)[1] == "length"


def test_a_stop_id_applies_even_when_end_of_text_is_ignored(play):
    assert play(b">", [GO, OK, EN], stop_token_ids=[OK], ignore_eos=True) == (["go", ""], "stop")


def test_rows_that_the_tokenizer_lacks_are_never_chosen_or_listed(tmp_path):
    engine = load(save(scripted_model([1, 310], runner_up=GO), tmp_path))
    for temperature in (0, 1):
        (output,) = engine.generate([[1]], greedy(1, temperature=temperature, logprobs=5))
        assert (output.token_ids, output.text) == ([GO], "go")
        assert all(top.token_id < 300 for top in output.logprobs[0].top)
    assert engine.generate([[310]], greedy(1, prompt_logprobs=0))[0].prompt_logprobs[0].text == ""


fragments = st.sampled_from([b"a", b"b", b"ab", b"\xff", *(bytes([byte]) for byte in OWL), OWL])


@given(
    st.lists(st.lists(fragments, max_size=3).map(b"".join), min_size=1),
    st.lists(st.text("ab🦉", min_size=1, max_size=4), max_size=3),
)
def test_any_cutting_of_the_bytes_gives_the_text_up_to_the_first_stop(pieces, stops):
    whole = b"".join(pieces).decode(errors="replace")
    ends = (n for n in range(len(whole) + 1) if whole[:n].endswith(tuple(stops)))
    end = next(ends, None)
    if end is not None:
        whole = whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]

    stream, text = TextStream(b"", stops), ""
    for i, piece in enumerate(pieces, 1):
        text += stream.push(piece, last=i == len(pieces))
        if stream.stopped_at:
            break
    assert (text, bool(stream.stopped_at)) == (whole, end is not None)


def decoded(vocabulary, token_ids):
    return b"".join(vocabulary.pieces[i] for i in token_ids).decode(errors="replace")


def test_a_byte_level_vocabulary_decodes_as_its_tokenizer_does(real):
    tokenizer = real[1]
    vocabulary, draw = Vocabulary.of(tokenizer, len(tokenizer)), random.Random(0)
    for token_ids in [range(len(tokenizer)), *(draw.choices(range(300), k=9) for _ in range(500))]:
        assert decoded(vocabulary, token_ids) == tokenizer.backend_tokenizer.decode(list(token_ids))


def test_a_sentencepiece_vocabulary_keeps_the_space_after_the_prompt():
    tokens = ["▁hi", "▁there", "!", *(f"<0x{byte:02X}>" for byte in OWL)]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    vocabulary = Vocabulary.of(PreTrainedTokenizerFast(tokenizer_object=backend), 7)
    assert (
        "hi" + decoded(vocabulary, range(1, 7)) == backend.decode(list(range(7))) == "hi there!🦉"
    )

    backend.decoder = decoders.CTC()
    with pytest.raises(SetupError, match="CTC"):
        Vocabulary.of(PreTrainedTokenizerFast(tokenizer_object=backend), 7)
