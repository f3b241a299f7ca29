"""Log-probabilities, in the shapes that clients read."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxllm.engine.results import Chunk
from jaxllm.text.tokenizer import Tokenizer

LOWEST = -9999.0  # JSON has no infinity


def entry(tokenizer: Tokenizer, chunk: Chunk) -> dict[str, Any]:
    """One token and its alternatives, as both chat and `/completion` list them."""

    def described(token: int, logprob: float) -> dict[str, Any]:
        piece = tokenizer.token_bytes(token)
        text = piece.decode(errors="replace")
        return {"id": token, "token": text, "bytes": list(piece), "logprob": _finite(logprob)}

    result = described(chunk.token, chunk.logprob)
    result["top_logprobs"] = [described(*alternative) for alternative in chunk.top]
    return result if chunk.mu is None else result | {"mu": chunk.mu}


def entries(tokenizer: Tokenizer, chunks: Iterable[Chunk]) -> list[dict[str, Any]]:
    """OpenAI's lists leave out the end token."""
    return [entry(tokenizer, x) for x in chunks if x.token not in tokenizer.end_tokens]


def columns(
    tokenizer: Tokenizer,
    rows: Iterable[tuple[int, float | None, Sequence[tuple[int, float]], int]],
) -> dict[str, list[Any]]:
    """`/v1/completions`' four lists, from each token, its score, alternatives and offset."""
    table: dict[str, list[Any]] = {
        name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    }
    for token, logprob, top, offset in rows:
        alternatives: dict[str, float] | None = None
        if logprob is not None:
            alternatives = {}
            for other, score in (*top, (token, logprob)):  # of two alike, the likelier stays
                alternatives.setdefault(_spelled(tokenizer, other), _finite(score))
        table["tokens"].append(_spelled(tokenizer, token))
        table["token_logprobs"].append(None if logprob is None else _finite(logprob))
        table["top_logprobs"].append(alternatives)
        table["text_offset"].append(offset)
    return table


def _spelled(tokenizer: Tokenizer, token: int) -> str:
    """Part of a character is written out as OpenAI does, so that two such keys differ."""
    piece = tokenizer.token_bytes(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST else LOWEST
