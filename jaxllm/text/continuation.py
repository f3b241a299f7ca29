"""The tokens of a text that goes on from a prompt."""

from functools import partial

from jaxllm.text.tokenizer import Tokenizer

_ANCHOR = "\U0010ffff"  # no vocabulary joins it to what follows


def continuation_tokens(
    tokenizer: Tokenizer, head: list[int], prompt: str | None, text: str, parse_special: bool = True
) -> list[int]:
    """What follows the tokens `head`. If they are those of a raw text, `prompt` is that text."""
    encode = partial(tokenizer.encode, parse_special=parse_special)
    # Where it can, the text is cut into the tokens that the model would have read.
    if prompt is not None and (tail := _after(head, encode(prompt + text))):
        return tail
    alone = encode(text, add_special=False)
    if not head or tokenizer.is_special(head[-1]) or tokenizer.decode(alone, special=True) == text:
        return alone
    # SentencePiece starts every text with a space of its own, which has no place in mid-text.
    anchor, whole = (encode(_ANCHOR + rest, add_special=False) for rest in ("", text))
    return _after(anchor, whole) or alone


def _after(head: list[int], whole: list[int]) -> list[int]:
    return whole[len(head) :] if whole[: len(head)] == head else []
