"""A plan in, one result out."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxllm.engine.drafts import Drafter
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk, Scored
from jaxllm.engine.runner import logprobs
from jaxllm.engine.runner.batches import Span, blank_spans, burst_entries, make_batch
from jaxllm.engine.runner.burst import NOT_RUN, decode_burst
from jaxllm.engine.runner.cache import DeviceCache
from jaxllm.engine.runner.maps import make_room
from jaxllm.engine.runner.masks import Masks
from jaxllm.engine.runner.programs import Call, compiled, prepare
from jaxllm.engine.runner.samplers import PendingDraw, Samplers
from jaxllm.engine.runner.variants import Variants
from jaxllm.engine.scheduler.plan import Coming, Outcome, Plan, Result, Scheduled
from jaxllm.errors import InputError, JaxllmError, ModelError, argument
from jaxllm.models.model import Model
from jaxllm.steps import bucket
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.tokenizer import Tokenizer

_NO_TOKEN = "no token is allowed: the grammar, biases, transform and ignore_eos exclude them all"


class _Placed(NamedTuple):
    """Where one sequence's share stands in the batch."""

    scheduled: Scheduled
    first_token: int
    outputs: range
    first_draw: int
    draws: list[PendingDraw]
    error: JaxllmError | None  # of its grammar

    @property
    def request(self) -> Request:
        return self.scheduled.sequence.request

    @property
    def draft(self) -> list[int]:
        return [draw.after for draw in self.draws[1:]]

    @property
    def span(self) -> Span:
        own = self.scheduled
        return Span(own.sequence.row, own.tokens + self.draft, own.entries, len(self.outputs))


class _Fetched(NamedTuple):
    """What a dispatch gave, on the host."""

    drawn: Int[np.ndarray, "rounds outputs width"]  # as `Draws` gives them
    tops: Any  # the `Alternatives` of each round, if any were wanted
    scores: Any = None  # what `logprobs.score` gave, if there were targets
    seen: Any = None  # every token's values at the points that are pooled

    def top(self, round: int, output: int, count: int) -> tuple[tuple[int, float], ...]:
        if not count:
            return ()
        return tuple(zip(*(x[round, output, :count].tolist() for x in self.tops), strict=True))


class Runner:
    """Owns all that is on the device. It reads sequences, and never changes one."""

    def __init__(
        self,
        variants: Variants,
        cache: DeviceCache,
        tokenizer: Tokenizer,
        grammars: GrammarCompiler,
        max_outputs: int,
        drafter: Drafter | None,
    ) -> None:
        self.model = model = variants.plain
        self._variants = variants
        self.cache = cache
        sizes = model.config.vocab_size, *cache.kv.cells.shape
        self.samplers = Samplers(model.kernels, tokenizer, *sizes)
        self.masks = Masks(grammars)
        self._end_tokens = model.kernels.put(np.array(sorted(tokenizer.end_tokens), np.int32))
        self._max_outputs = max_outputs
        self._drafter = drafter

    def run(self, plan: Plan) -> Result:
        make_room()
        snapshots = self.cache.apply(plan.edits)
        for sequence in plan.admitted:
            if sequence.request.limit:
                self.samplers.install(sequence)
        if not (placed := self._place(plan.scheduled)):
            return Result([], snapshots)
        model = self._variants.model_for(plan.scheduled)
        if plan.coming:
            prepare(self._coming_calls(model, placed, plan.coming))
        start = time.perf_counter()
        fetched = self._burst(model, placed, plan) if plan.as_burst else self._step(model, placed)
        self.masks.note_step((time.perf_counter() - start) / len(fetched.drawn))
        rounds = [len(fetched.drawn) if x < plan.bursting else 1 for x in range(len(placed))]
        return Result([_outcome(fetched, *x) for x in zip(placed, rounds, strict=True)], snapshots)

    def prepare_step(self, tokens: int, outputs: int, lora: str | None = None) -> None:
        """Compiles or loads the model's program for a step of this size, and runs nothing."""
        model = self._variants.with_adapters({0: lora} if lora else {})
        prepare([self.cache.step_call(model, blank_spans(tokens, outputs), self._max_outputs)])

    def _place(self, scheduled: list[Scheduled]) -> list[_Placed]:
        drafts = {}
        if self._drafter and any(each.draft for each in scheduled):
            drafts = self._drafter.guess(scheduled, self.samplers, self.cache.kv)
        placed, token, output, first_draw = [], 0, 0, 0
        for each in scheduled:
            sequence, end, error = each.sequence, output + each.outputs, None
            try:
                draft = drafts.get(sequence, [])
                draws = self.masks.draws(sequence, end - 1, draft) if each.draws else []
            except JaxllmError as failure:  # It still draws, since a burst has no gaps.
                draws, error = [PendingDraw(sequence, end - 1)], failure
            end += len(draws[1:])
            placed.append(_Placed(each, token, range(output, end), first_draw, draws, error))
            output, first_draw = end, first_draw + len(draws)
            token += len(each.tokens) + len(draws[1:])
        return placed

    def _coming_calls(self, model: Model, placed: list[_Placed], coming: Coming) -> Iterator[Call]:
        """Stand-ins for this step's calls, and for those that the replies will go on with."""
        due = [draw for each in placed for draw in each.draws[:1]]
        tops = any(draw.sequence.request.options.top_logprobs for draw in due)
        steps = [blank_spans(size, size) for size in coming.steps]
        if not any(each.request.pooling for each in placed):
            steps.append([each.span for each in placed])
        for spans in steps:
            yield self.cache.step_call(model, spans, self._max_outputs)
            shape = np.size(make_batch(spans, self._max_outputs).outputs), model.config.vocab_size
            logits = jax.ShapeDtypeStruct(shape, np.float32, sharding=model.kernels.sharding())
            yield self.samplers.draw_call(self.samplers.states, logits, due[: len(logits)])
            if tops:
                yield self._on_logits(logprobs.alternatives, logits, np.ones(len(logits), bool))
        for size in coming.bursts:
            wanted = np.ones(size, bool) if tops else None
            yield self._burst_call(model, blank_spans(size, size), due[:size], wanted, (1, size))
        if coming.edits:
            yield from self.cache.edit_calls(coming.swaps)
        if coming.drafts and self._drafter:
            yield from self._drafter.calls(coming.drafts, self.samplers, self.cache.kv)

    def _step(self, model: Model, placed: list[_Placed]) -> _Fetched:
        spans, poolings = [x.span for x in placed], [x.request.pooling for x in placed]
        watched = tuple(sorted({pooling.point for pooling in poolings if pooling}))
        logits, seen = self.cache.step(model, spans, self._max_outputs, watched=watched)
        samplers = self.samplers
        drawn = tops = scores = None
        if draws := [draw for each in placed for draw in each.draws]:
            samplers.states, drawn = samplers.draw(samplers.states, logits, draws)
        if (wanted := _alternatives_wanted(len(logits), placed)) is not None:
            tops = self._on_logits(logprobs.alternatives, logits, wanted).run()
        if scoring := [each for each in placed if each.scheduled.targets]:
            targets = np.full(len(logits), -1, np.int32)
            for each in scoring:
                targets[each.outputs[: len(each.scheduled.targets)]] = each.scheduled.targets
            scores = self._on_logits(logprobs.score, logits, targets).run()
        words, tops, scores, seen = jax.device_get((drawn, tops, scores, seen))
        one_round = np.zeros((1, 0, 3), np.int32) if words is None else words[None]
        return _Fetched(one_round, jax.tree.map(lambda x: x[None], tops), scores, seen)

    def _on_logits(self, function: Callable, *arguments: Any) -> Call:
        kernels = self.model.kernels
        return compiled(function, kernels, static_argnums=0).call(kernels, *arguments)

    def _burst(self, model: Model, placed: list[_Placed], plan: Plan) -> _Fetched:
        spans, due = [each.span for each in placed], [each.draws[0] for each in placed]
        wanted = _alternatives_wanted(bucket(len(spans)), placed)
        call = self._burst_call(model, spans, due, wanted, (plan.rounds, plan.bursting))
        self.cache.kv, self.samplers.states, results = call.run()
        drawn, tops = jax.device_get(results)
        return _Fetched(drawn[drawn[:, 0, 0] != NOT_RUN], tops)

    def _burst_call(
        self,
        model: Model,
        spans: list[Span],
        due: list[PendingDraw],
        wanted: Bool[np.ndarray, " outputs"] | None,
        limits: tuple[int, int],
    ) -> Call:
        batch = make_batch(spans, self._max_outputs)
        program = compiled(decode_burst, self.model.kernels, donate_argnames=("cache", "states"))
        return program.call(
            model,
            self.cache.kv,
            batch,
            burst_entries(spans),
            self.samplers.prepare(due, np.size(batch.outputs)),
            self.samplers.states,
            wanted,
            self._end_tokens,
            np.array(limits, np.int32),
        )


def _alternatives_wanted(size: int, placed: list[_Placed]) -> Bool[np.ndarray, " outputs"] | None:
    asking = (each for each in placed if each.request.options.top_logprobs)
    outputs = [output for each in asking for output in each.outputs]
    return np.isin(np.arange(size), outputs) if outputs else None


def _outcome(fetched: _Fetched, placed: _Placed, rounds: int) -> Outcome:
    options, error = placed.request.options, placed.error
    scores = []
    for output, token in zip(placed.outputs, placed.scheduled.targets, strict=False):
        logprob, greedy = (x[output].item() for x in fetched.scores)
        scores.append(Scored(token, logprob, greedy, fetched.top(0, output, options.top_logprobs)))
    values, numbers = None, not any(math.isnan(scored.logprob) for scored in scores)
    if pooling := placed.request.pooling:
        values = fetched.seen[pooling.point][placed.first_token :][: len(placed.scheduled.tokens)]
        numbers = bool(np.isfinite(values).all())
    if not numbers:
        error = _not_numbers()

    # A sequence has either several draws in one round, for a draft, or one in each of several.
    own = fetched.drawn[:rounds, placed.first_draw : placed.first_draw + len(placed.draws)]
    words = own.reshape(-1, own.shape[-1])
    tokens, floats = words[:, 0].tolist(), words.view(np.float32)[:, 1:].tolist()
    ahead = placed.draft or tokens[:-1]
    chunks = []
    for index, (token, (logprob, mu, *_)) in enumerate(zip(tokens, floats, strict=True)):
        if error or (index and tokens[index - 1] != ahead[index - 1]):
            break
        if token < 0:
            error = _not_numbers() if math.isnan(logprob) else InputError(_NO_TOKEN)
            break
        round, draw = divmod(index, len(placed.draws))
        top = fetched.top(round, placed.draws[draw].output, options.top_logprobs)
        chunks.append(Chunk("", token, logprob, top, mu if options.numbers["mirostat"] else None))
    sampled = tuple(x[-1] for x in floats) if options.sampled_logprobs else ()
    return Outcome(chunks, scores, ahead, error, sampled, values)


def _not_numbers() -> ModelError:
    return ModelError(
        "the logits are NaN: the weights are damaged, or the cache type overflows; "
        f"try {argument('cache_type', 'f32')}"
    )
