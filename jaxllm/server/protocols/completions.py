"""POST /v1/completions"""

from collections.abc import Iterator

from jaxllm.engine.results import Chunk
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.server.fields import Fields
from jaxllm.server.options import Given
from jaxllm.server.protocols import logprobs
from jaxllm.server.protocols.openai import OpenAIAnswer, output_format
from jaxllm.server.replies import Json
from jaxllm.server.service import Service
from jaxllm.server.worker import Update
from jaxllm.text.stream import TextStream

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone


class TextAnswer(OpenAIAnswer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.refuse_any("suffix")
        if body.get("best_of", object, 1) not in (1, body.values.get("n")):
            body.refuse("best_of", "is not supported")
        self._echo = self.long_events = body.get("echo", bool, False)
        self._alternatives = body.whole("logprobs", 0, MAX_ALTERNATIVES)
        self.requests = service.requests(
            body,
            service.prompts(body),
            "prompt",
            extra=[Given("logprobs", "top_logprobs", self._alternatives), *output_format(body)],
            defaults={"max_tokens": DEFAULT_MAX_TOKENS},
            scored=self._echo and self._alternatives is not None,
        )
        self._offsets: dict[int, int] = {}  # for each choice that has begun, its text's length

    def choice(self, index: int) -> Json:
        return self._piece(index, self.outputs[index].chunks, finished=True)

    def events(self, update: Update) -> Iterator[Json]:
        yield self.event(self._piece(update.choice, update.chunks, update.finished))

    def _piece(self, index: int, chunks: list[Chunk], finished: bool) -> Json:
        if echoing := self._echo and index not in self._offsets:
            chunks = [*self._prompt_chunks(index), *chunks]
        rows, offset = [], self._offsets.get(index, 0)
        for place, chunk in enumerate(chunks):
            logprob = None if echoing and not place else chunk.logprob  # nothing predicts the first
            rows.append((chunk.token, logprob, chunk.top, offset))
            offset += len(chunk.text)
        self._offsets[index] = offset
        wanted = self._alternatives is not None
        return {
            "index": index,
            "text": "".join(chunk.text for chunk in chunks),
            "logprobs": logprobs.columns(self.service.tokenizer, rows) if wanted else None,
            "finish_reason": self.outputs[index].finish_reason if finished else None,
        }

    def _prompt_chunks(self, index: int) -> list[Chunk]:
        output = self.outputs[index]
        stream = TextStream(self.service.tokenizer, special=output.request.options.special)
        chunks = [Chunk(stream.push(token), token, 0.0) for token in output.request.tokens]
        chunks[-1] = chunks[-1]._replace(text=chunks[-1].text + stream.flush())
        for place, score in enumerate(output.scores, 1):
            chunks[place] = chunks[place]._replace(logprob=score.logprob, top=score.top)
        return chunks
