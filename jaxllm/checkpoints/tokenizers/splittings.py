"""The ways in which byte-level BPE cuts text into the words inside which it merges."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the words that the one before it left
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    composes: bool = False  # text is first normalized to NFC


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _modern(digits: str, letters: str = r"\p{L}", symbols: str = r"[^\s\p{L}\p{N}]") -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}| ?{symbols}+[\r\n]*|{_SPACES}"


def _cased(suffix: str, digits: str) -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

GPT2 = Splitting((_GPT2,))
GPT_NEOX = GPT2._replace(composes=True)
STARCODER = Splitting((_DIGIT, _GPT2))
FALCON = Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))
LLAMA3 = Splitting((_modern(_THREE_DIGITS),), whole_words=True)
QWEN2 = Splitting((_modern(_DIGIT),), composes=True)
QWEN35 = Splitting((_modern(_DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]"),), composes=True)
TEKKEN = Splitting((_cased("", _DIGIT),), whole_words=True)
GPT4O = Splitting((_cased(f"{_CONTRACTION}?", _THREE_DIGITS),))

_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek's first tokenizer has a list of cased letters, which leaves these out.
_UNLISTED = (
    "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001df2a"
)
DEEPSEEK_CODER = Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _DIGIT))
DEEPSEEK_LLM = Splitting(
    (
        r"[\r\n]",
        rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _ASIAN_SCRIPTS,
        r"\p{N}+",
    )
)
DEEPSEEK_V3 = Splitting(
    (
        _THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    )
)
