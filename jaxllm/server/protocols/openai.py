"""What OpenAI's two routes have in common: the envelope, usage and `response_format`."""

import secrets
import time
from collections.abc import Iterator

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
        body.get("model", str)  # there is one model, whatever it is called
        self._report_usage = body.inner("stream_options", {}).get("include_usage", bool, False)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
            "system_fingerprint": service.fingerprint,
        }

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
        seed = self.requests[0].options.seed
        return {**self._head, "object": kind, "seed": seed, "choices": choices}

    def _totals(self) -> Json:
        """A prompt counts once, however many samples it has. Timings are the first choice's."""
        first, sample = self.outputs[0], self.requests[0].options.sample
        prompts = [x for x in self.outputs if x.request.options.sample == sample]
        read = sum(len(x.request.tokens) for x in prompts)
        written = sum(len(x.chunks) for x in self.outputs)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.cached for x in prompts)},
        }
        return {"usage": usage, "timings": first.completion().timings}


def response_format(body: Fields) -> list[Given]:
    wanted = body.inner("response_format", {"type": "text"})
    kind = wanted.one_of("type", ("text", "json_object", "json_schema"))
    if kind == "text":
        return []
    if kind == "json_object":
        schema = wanted.get("schema", dict, ANY_OBJECT)
    else:
        schema = named_schema(wanted.inner("json_schema"))
    return [Given("response_format", "json_schema", schema)]


def named_schema(wanted: Fields) -> Json:
    wanted.get("name", str)
    wanted.get("strict", bool)  # it always is
    return wanted.get("schema", dict, REQUIRED)
