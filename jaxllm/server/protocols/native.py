"""llama.cpp's own routes for text: POST /completion, /tokenize and /detokenize."""

from collections.abc import Iterator
from typing import Any

from jaxllm.engine.inputs import MAX_PROMPT_TOKENS
from jaxllm.engine.results import Chunk
from jaxllm.options import MAX_ALTERNATIVES
from jaxllm.server.fields import REQUIRED, Fields
from jaxllm.server.options import Given
from jaxllm.server.protocols import logprobs
from jaxllm.server.refusal import blaming
from jaxllm.server.replies import Answer, Json
from jaxllm.server.service import Service, is_batch
from jaxllm.server.slots import generation_settings
from jaxllm.server.worker import Update

_ANY_SEED = 2**32 - 1  # llama.cpp's -1, as its clients read it back. Elsewhere it is a seed.


class NativeAnswer(Answer):
    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.refuse_any("post_sampling_probs")
        body.get("cache_prompt", bool)  # reuse changes no bit, so it is always on
        self._return_tokens = body.get("return_tokens", bool, False)
        self._alternatives = body.whole("n_probs", 0, MAX_ALTERNATIVES, 0)
        extra = [Given("n_probs", "top_logprobs", self._alternatives)]
        if body.get("seed", object) == _ANY_SEED:
            extra.append(Given("seed", "seed", -1))
        self.requests = service.requests(
            body, service.prompts(body), "prompt", extra=extra, defaults=service.llm.recommended
        )
        self._as_list = is_batch(body.values["prompt"]) or len(self.requests) > 1

    def whole(self, slots: dict[int, int]) -> Any:
        replies = [
            self._piece(index, slots[index], output.chunks, self._return_tokens)
            | self._ending(index)
            for index, output in enumerate(self.outputs)
        ]
        return replies if self._as_list else replies[0]

    def events(self, update: Update) -> Iterator[Json]:
        for chunk in update.chunks:
            yield self._piece(update.choice, update.slot, [chunk], with_tokens=True)
        if update.finished:
            yield self._piece(update.choice, update.slot, [], False) | self._ending(update.choice)

    def _piece(self, index: int, slot: int, chunks: list[Chunk], with_tokens: bool) -> Json:
        piece = {
            "index": index,
            "content": "".join(chunk.text for chunk in chunks),
            "tokens": [chunk.token for chunk in chunks] if with_tokens else [],
            "id_slot": slot,
            "stop": False,
        }
        if self._alternatives:
            tokenizer = self.service.tokenizer
            piece["completion_probabilities"] = [logprobs.entry(tokenizer, x) for x in chunks]
        return piece

    def _ending(self, index: int) -> Json:
        output, service = self.outputs[index], self.service
        done = output.completion()
        stopped = "word" if done.stop_string else "eos"
        policy = output.request.policy
        beyond = output.evaluated - policy.context
        discard = getattr(policy, "discard", 1)
        return {
            "stop": True,
            "model": output.request.options.lora or service.name,
            "system_fingerprint": service.fingerprint(output.request.variant),
            "prompt": service.tokenizer.decode(output.request.tokens, special=True),
            "generation_settings": generation_settings(output),
            "stop_type": "limit" if done.finish_reason == "length" else stopped,
            "stopping_word": done.stop_string or "",
            "truncated": beyond > 0,
            "tokens_predicted": len(done.tokens),
            "tokens_evaluated": done.prompt_tokens,
            "tokens_cached": policy.context - -beyond % discard if beyond > 0 else output.evaluated,
            "timings": done.timings,
        }


def tokenize(service: Service, body: Fields) -> Json:
    with blaming("content"):
        tokens = service.tokens(
            body.get("content", (str, list), REQUIRED),
            "content",
            MAX_PROMPT_TOKENS,
            add_special=body.get("add_special", bool, False),
            parse_special=body.get("parse_special", bool, True),
        )
    if not body.get("with_pieces", bool, False):
        return {"tokens": tokens}
    pieces = {token: _text_or_bytes(service.tokenizer.token_bytes(token)) for token in set(tokens)}
    return {"tokens": [{"id": token, "piece": pieces[token]} for token in tokens]}


def detokenize(service: Service, body: Fields) -> Json:
    tokens = body.get("tokens", list, REQUIRED)
    with blaming("tokens"):
        tokens = tokens and service.inputs.checked_tokens(tokens, "tokens")
    return {"content": service.tokenizer.decode(tokens, special=True)}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
