"""What OpenAI's routes have in common: the envelope, usage and `response_format`."""

import secrets
import time
from collections.abc import Iterator
from functools import cached_property

from jaxllm.engine.results import Chunk
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.options import ANY_OBJECT, Given
from jaxllm.server.replies import Answer, Json
from jaxllm.server.service import Service


class OpenAIAnswer(Answer):
    last_event = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        self._report_usage = body.inner("stream_options", {}).get("include_usage", bool, False)
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())

    @cached_property
    def _head(self) -> Json:
        return {"id": self._id, "created": self._created, **self.provenance()}

    def choice(self, index: int) -> Json:
        raise NotImplementedError

    def whole(self, slots: dict[int, int]) -> Json:
        choices = [self.choice(index) for index in range(len(self.outputs))]
        return self._envelope(self.whole_object, choices) | self._totals()

    def event(self, choice: Json) -> Json:
        event = self._envelope(self.chunk_object, [choice])
        return event | {"usage": None} if self._report_usage else event

    def closing_events(self) -> Iterator[Json]:
        if self._report_usage:
            yield self._envelope(self.chunk_object, []) | self._totals()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _totals(self) -> Json:
        """A prompt counts once, however many samples it has. Timings are the first choice's."""
        first, sample = self.outputs[0], self.requests[0].options.sample
        prompts = [x for x in self.outputs if x.request.options.sample == sample]
        read = sum(len(x.request.tokens) for x in prompts)
        written = sum(len(x.chunks) for x in self.outputs)
        thought = sum(reasoning_tokens(x.chunks) for x in self.outputs)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached for x in prompts)},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }
        return {"usage": usage, "timings": first.completion().timings}


def reasoning_tokens(chunks: list[Chunk]) -> int:
    """The tokens before the answer shows, if they hold a thought."""
    shown = [(index, delta.kind) for index, chunk in enumerate(chunks) for delta in chunk.deltas]
    if all(kind != "reasoning" for _, kind in shown):
        return 0
    return next((index for index, kind in shown if kind != "reasoning"), len(chunks))


def output_format(fields: Fields, key: str = "response_format") -> list[Given]:
    wanted = fields.inner(key, {"type": "text"})
    kind = wanted.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return []
    if kind == "json_object":
        return [Given(wanted.path, "json_schema", wanted.get("schema", dict, ANY_OBJECT))]
    # Responses has no `json_schema` around these.
    named = wanted.inner("json_schema") if key == "response_format" else wanted
    named.get("name", str)
    named.get("strict", bool)  # it always is
    return [Given(wanted.path, "json_schema", named.get("schema", dict, REQUIRED))]
