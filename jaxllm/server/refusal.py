"""Errors, as clients read them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxllm.errors import CacheFileError, InputError, JaxllmError, PromptTooLong

_KINDS = {
    401: "authentication",
    403: "permission",
    404: "not_found",
    500: "server",
    501: "not_supported",
    503: "unavailable",
}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_ANTHROPIC_ROUTES = ("/v1/messages", "/messages")
_OPENAI_ROUTES = ("/v1/", "/chat/", "/completions", "/embeddings", "/models", "/responses")


class Refusal(JaxllmError):
    """An HTTP status, its cause, and the field of the request that is at fault."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message if not field or field in message else f"{field}: {message}", field)
        self.status = status

    def to_json(self, path: str) -> dict[str, Any]:
        """In the route's own shape. `code` is text or null, but the status in llama.cpp's."""
        anthropic = path.startswith(_ANTHROPIC_ROUTES)
        kind, code = self._kind_and_code(native=not (anthropic or path.startswith(_OPENAI_ROUTES)))
        error = {"message": str(self), "type": f"{kind}_error", "param": self.field, "code": code}
        if anthropic:
            error["type"] = _ANTHROPIC_TYPES.get(self.status, error["type"])
            return {"type": "error", "error": error}
        return {"error": error}

    def _kind_and_code(self, native: bool) -> tuple[str, str | int | None]:
        return _KINDS.get(self.status, "invalid_request"), self.status if native else None


class TooLong(Refusal):
    """Clients look for this one, and shorten their history."""

    def _kind_and_code(self, native: bool) -> tuple[str, str | int | None]:
        if native:
            return "exceed_context_size", self.status
        return "invalid_request", "context_length_exceeded"


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except (InputError, CacheFileError) as error:
        raise blamed(error, field) from None


def blamed(error: JaxllmError, field: str | None) -> Refusal:
    if isinstance(error, PromptTooLong):
        # LangChain and Anthropic's clients know the library's words, and LiteLLM knows these.
        return TooLong(f"{error}; shorten what is longer than the model's context length", field)
    return Refusal(str(error), field)


def from_failure(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    return Refusal(str(error), status=400 if isinstance(error, InputError) else 500)
