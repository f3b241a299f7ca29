from hypothesis import given
from hypothesis import strategies as st

from jaxllm.text.prefix import common_prefix

TEXTS = st.text("a\0🚲\ud800", max_size=4)


@given(TEXTS, TEXTS, TEXTS)
def test_texts_and_tokens_agree_up_to_their_first_difference(start, left, right):
    a, b = start + left, start + right
    expected = max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])
    assert common_prefix(a, b) == common_prefix([*map(ord, a)], [*map(ord, b)]) == expected
