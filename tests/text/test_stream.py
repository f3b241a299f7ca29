from bisect import bisect_right

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm.errors import InputError
from jaxllm.text.stream import TextStream
from tests.text.conftest import byte_tokens


class Script:
    """A tokenizer whose token `i` is the `i`th of the given byte strings."""

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__

    def is_special(self, id):
        return False


def run(pieces, stop=()):
    stream = TextStream(Script(pieces), stop)
    return [*map(stream.push, range(len(pieces))), stream.flush()], stream.stopped


def test_a_stop_string_split_over_tokens_is_never_shown():
    assert run([b"go ", b"EN", b"D", b"!"], ["END"]) == (["go ", "", "", "", ""], "END")


def test_the_start_of_a_stop_string_is_released_at_the_end():
    assert run([b"a", b"EN"], ["END"]) == (["a", "", "EN"], None)


def test_held_text_is_released_as_soon_as_it_cannot_match():
    assert run([b"EN", b"E", b"x"], ["END"]) == (["", "EN", "Ex", ""], None)


def test_the_earliest_match_wins():
    assert run([b"one two three"], ["three", "two"]) == (["one ", ""], "two")


def test_a_character_split_over_tokens_comes_whole(small):
    stream = TextStream(small)
    assert [stream.push(id) for id in byte_tokens(b"\xf0\x9f\x9a\xb2")] == ["", "", "", "🚲"]


def test_prompt_and_output_join_to_the_true_text(small):
    *prompt, output = small.encode("Hello world")
    assert len(prompt) == 2
    assert "Hello" + TextStream(small).push(output) == "Hello world"


def test_special_tokens_show_only_when_asked(small):
    assert TextStream(small).push(2) == ""
    assert TextStream(small, special=True).push(2) == "</s>"


@pytest.mark.parametrize("stop", ["", None, "\ud800"])
def test_a_stop_string_must_be_text(small, stop):
    with pytest.raises(InputError, match="a stop string"):
        TextStream(small, [stop])


def test_long_stop_strings_cost_two_searches_for_each_character(monkeypatch):
    searches = []
    monkeypatch.setattr(
        "jaxllm.text.stream.bisect_right", lambda *x: searches.append(1) or bisect_right(*x)
    )
    stops = ["a" * (4000 - n) + f"b{n}." for n in range(256)]
    pieces = [b"aaaaa"] * 1000 + [b"b7", b"."]
    chunks, stopped = run(pieces, stops)
    assert ("".join(chunks), stopped) == ("a" * 1007, stops[7])
    assert 5003 < len(searches) < 2 * 5003


def plain_model(pieces, stops):
    """Decode everything again after each token, and cut at the first stop string."""
    whole = b"".join(pieces).decode(errors="replace")
    for count in range(len(pieces) + 1):
        text = b"".join(pieces[:count]).decode(errors="replace")
        if count < len(pieces) and not whole.startswith(text):
            text = text[:-1]
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            return text[: min(found)[0]], min(found)[1]
    return whole, None


BYTES = st.sampled_from(b"aab\xc3\xa9\xf0\x9f\x9a\xb2\xff")
PIECES = st.lists(st.lists(BYTES, max_size=4).map(bytes), max_size=12)
STOPS = st.lists(st.text("abé🚲", min_size=1, max_size=4), max_size=3)


@settings(max_examples=300, deadline=None)
@given(PIECES, STOPS)
def test_the_stream_agrees_with_a_plain_model(pieces, stops):
    chunks, stopped = run(pieces, stops)
    assert ("".join(chunks), stopped) == plain_model(pieces, stops)


@settings(deadline=None)
@given(PIECES, STOPS)
def test_a_new_stream_continues_from_what_was_held(pieces, stops):
    expected, _ = run(pieces, stops)
    held = b""
    for token in range(len(pieces)):
        stream = TextStream(Script(pieces), stops, held=held)
        assert stream.push(token) == expected[token]
        if stream.stopped:
            return
        held = stream.held
        assert len(held) <= 3 + max((len(stop.encode()) for stop in stops), default=0)
    assert TextStream(Script(pieces), stops, held=held).flush() == expected[-1]
