"""A continuation's tokens spell that text and no other."""

import pytest

from jaxllm.text.continuation import continuation_tokens


@pytest.mark.parametrize("name", ["small", "legacy", "gpt2"])
@pytest.mark.parametrize("as_text", [True, False])
@pytest.mark.parametrize(
    ("prompt", "text"),
    [("Hel", "lo"), ("Hello", " world"), ("a wor", "ld the"), ("a\n", "\nthe"), ("a ", " é")],
)
def test_no_space_is_added_or_lost_at_the_join(request, name, as_text, prompt, text):
    tokenizer = request.getfixturevalue(name)
    head = tokenizer.encode(prompt)
    tail = continuation_tokens(tokenizer, head, prompt if as_text else None, text)
    assert tokenizer.decode(tail) == text


def test_after_bos_alone_a_text_starts_as_any_does(small):
    bos, *rest = small.encode("Hello world")
    assert continuation_tokens(small, [bos], None, "Hello world") == rest
