"""A call with a list of prompts: reading the list, running it, and keeping what it has made."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, TypeVar

from jaxllm.api.progress import progress_bar
from jaxllm.api.stream import Stream
from jaxllm.display import is_watched
from jaxllm.engine.engine import Engine
from jaxllm.engine.output import Output
from jaxllm.engine.prompts import for_embeddings, for_pairs, for_prompts, is_chat
from jaxllm.engine.request import Request
from jaxllm.engine.results import Completion
from jaxllm.errors import InputError
from jaxllm.options import merge, variant_settings

T = TypeVar("T")

_QUIET_SECONDS = 2.0
_CUT_SHORT = ("cancelled", "error")


def as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    is_one = is_chat(batch) or (batch and isinstance(batch[0], numbers.Integral))
    return [batch] if is_one else batch


def only_prompt(prompts: Any) -> Any:
    if len(batch := as_batch(prompts)) != 1 or isinstance(batch[0], Mapping):
        raise InputError("a prompt cache serves one prompt, given as text or token ids")
    return batch[0]


def generations(
    engine: Engine, prompts: Any, errors: str, *options: Mapping[str, Any]
) -> list[Request]:
    if errors not in ("raise", "return"):
        raise InputError(f'errors must be "raise" or "return", not {errors!r}')
    labelled = {f"prompt {index}": prompt for index, prompt in enumerate(as_batch(prompts))}
    return for_prompts(engine.inputs, labelled, merge(*options))


def scorings(
    engine: Engine, pairs: Any, top: int, defaults: Mapping[str, Any], lora: Any, steer: Any
) -> list[Request]:
    if isinstance(pairs, str | bytes | Mapping) or not isinstance(pairs, Iterable):
        raise InputError("score takes a list of (prompt, continuation) pairs")
    labelled = {f"pair {index}": pair for index, pair in enumerate(pairs)}
    variant = variant_settings(defaults, {"lora": lora, "steer": steer})
    return for_pairs(engine.inputs, labelled, top, **variant)


def embeddings(
    engine: Engine, texts: Any, pooling: str, point: str, variant: Mapping[str, Any]
) -> list[Request]:
    labelled = {f"text {index}": text for index, text in enumerate(as_batch(texts))}
    return for_embeddings(engine.inputs, labelled, pooling, point, **variant)


def whole_embedding(output: Output, normalize: bool) -> Any:
    """None if it was cut short, since the mean of a part would pass for an embedding."""
    return None if output.finish_reason in _CUT_SHORT else output.embedding(normalize)


def whole_score(output: Output) -> Any:
    """None if it was cut short, since the sum of a part would pass for a score."""
    return output.score() if len(output.scores) == len(output.request.targets) else None


class Calls:
    """`progress` says whether a long call shows a bar by itself, where someone can see it."""

    def __init__(self, engine: Engine, progress: bool) -> None:
        self.interrupted: list[Any] = []
        self._engine, self._progress = engine, progress

    def run(
        self,
        prepare: Callable[[], list[Request]],
        result: Callable[[Output], T],
        check: bool = True,
        progress: bool | None = None,
    ) -> list[T]:
        """`result` must take an output that was cut short too."""
        requests, outputs = self._prepared(prepare), dict[int, Output]()
        running = self._engine.run(requests, outputs)
        with self._watching(outputs, len(requests), result, progress), closing(running):
            return [result(output.check() if check else output) for output in running]

    def finish(self, start: Callable[[], Stream], progress: bool | None) -> list[Completion]:
        stream = self._prepared(start)
        with self._watching({0: stream._output}, 1, Output.completion, progress), stream:
            return [stream.completion()]

    def _prepared(self, prepare: Callable[[], T]) -> T:
        try:
            return prepare()
        except KeyboardInterrupt:
            self.interrupted = []  # An earlier call's results would pass for this one's.
            raise

    @contextmanager
    def _watching(
        self, outputs: dict[int, Output], total: int, result: Callable, progress: bool | None
    ) -> Iterator[None]:
        if not isinstance(progress, bool | None):
            raise InputError(f"progress must be True, False or None, not {progress!r:.40}")
        shown = self._progress and is_watched() if progress is None else progress
        delay = 0 if progress else _QUIET_SECONDS
        try:
            with progress_bar(outputs, total, delay) if shown else nullcontext():
                yield
        except KeyboardInterrupt as interrupt:
            ended = map(outputs.get, range(total))
            self.interrupted = [result(x) if x and x.finished else None for x in ended]
            whole = sum(x.finish_reason not in _CUT_SHORT for x in outputs.values())
            interrupt.add_note(f"{whole} of {total} had finished: see llm.interrupted")
            raise
