"""One step of the engine: plan, draft, evaluate, draw, commit."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from jaxllm import steps
from jaxllm.engine.batches import Run, make_batch
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.generation import Generation
from jaxllm.engine.options import MAX_ALTERNATIVES
from jaxllm.engine.requests import Requests
from jaxllm.engine.results import Chunk
from jaxllm.engine.samplers import Samplers, Turn, score, unpack
from jaxllm.engine.scheduler import Scheduler
from jaxllm.errors import InputError, JaxllmError, ModelError
from jaxllm.models.model import Model

_NOT_NUMBERS = "the logits are NaN: the weights are damaged, or the cache type overflows (try f32)"
_NO_TOKEN = "no token is allowed: the grammar, biases, transform and ignore_eos exclude them all"


@dataclass
class Part:
    """One generation's share of a step."""

    generation: Generation
    tokens: list[int]  # its own, which are certain
    draft: list[int]
    turns: list[Turn]
    scored: range  # the outputs that score its prompt
    outputs: int
    length: int  # of its row before the step


class Stepper:
    def __init__(
        self,
        model: Model,
        requests: Requests,
        scheduler: Scheduler[Generation],
        drafter: Drafter | None,
        burst: int,
    ) -> None:
        self.model = model
        self.requests = requests
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.drafter = drafter
        self.burst = burst
        rows, context = self.pool.cache.cells.shape
        vocab_size = model.config.vocab_size
        self.samplers = Samplers(model.kernels, requests.tokenizer, vocab_size, rows, context)
        self.evaluated = 0  # tokens, over all steps

    def step(self) -> None:
        plan = self.scheduler.plan()
        for generation in self.scheduler.take_admitted():
            self._begin(generation)
        plan = {generation: count for generation, count in plan.items() if not generation.finished}
        parts = self._lay_out(plan, self._drafts(plan))
        if not parts:
            return
        runs = [Run(part.generation.row, part.tokens + part.draft, part.outputs) for part in parts]
        turns = [turn for part in parts for turn in part.turns]
        batch = make_batch(runs, self.scheduler.max_outputs)

        # Plain decodes feed each other on the device, and the host reads them all at the end.
        results = []
        for _ in range(self._burst_length(parts)):
            self.pool.cache, out = steps.step(self.model, self.pool.cache, batch, donate=True)
            self.evaluated += sum(len(run.tokens) for run in runs)
            if turns:
                states, tokens, draws = self.samplers.draw(self.samplers.states, out.logits, turns)
                self.samplers.states, batch = states, batch._replace(tokens=tokens)
                results.append(draws)
        out.check()
        chunks = self._score(parts, out.logits)
        rounds, first = [unpack(draws) for draws in results], 0
        for part in parts:
            own = slice(first, first := first + len(part.turns))
            self._commit(part, [draw for draws in rounds for draw in draws[own]], chunks)

    def finish(self, generation: Generation, reason: str, error: JaxllmError | None = None) -> None:
        generation.mark(2)
        if generation.save_end and generation.row >= 0 and not error:
            self._save(generation)
        self.scheduler.release(generation)
        generation.matcher = generation.snapshot = None
        generation.error, generation.finish_reason = error, reason

    def _begin(self, generation: Generation) -> None:
        generation.mark(0)
        if generation.limit:
            self.samplers.install(generation)
        if generation.options.grammar and not generation.matcher:
            try:
                generation.matcher = self.requests.grammars.matcher(generation.options.grammar)
                for token in generation.tokens[generation.grammar_start :]:
                    generation.matcher.accept(token)
            except JaxllmError as error:
                self.finish(generation, "error", error)

    def _drafts(self, plan: dict[Generation, int]) -> dict[Generation, list[int]]:
        decoding = [generation for generation in plan if generation.chunks]
        if not self.drafter or not decoding:
            return {}
        scheduler, planned = self.scheduler, sum(plan.values())
        outputs = sum(generation.outputs(count) for generation, count in plan.items())
        spare = min(scheduler.batch_size - planned, scheduler.max_outputs - outputs)
        scheduler.free_cells(planned + min(spare, len(decoding) * self.drafter.longest))
        return self.drafter.propose(
            decoding, scheduler, self.samplers, min(spare, self.pool.free - planned)
        )

    def _lay_out(
        self, plan: dict[Generation, int], drafts: dict[Generation, list[int]]
    ) -> list[Part]:
        parts, output = [], 0
        for generation, count in plan.items():
            reaches_end = count == generation.pending
            scored = range(output, output + generation.outputs(count) - reaches_end)
            turns: list[Turn] = []
            if reaches_end and generation.limit:
                try:
                    turns = _turns(generation, scored.stop, drafts.get(generation, []))
                except JaxllmError as error:
                    self.finish(generation, "error", error)
                    continue
            tokens = generation.tokens[generation.evaluated : generation.evaluated + count]
            draft = [turn.after for turn in turns[1:]]
            outputs, length = (
                generation.outputs(count) + len(draft),
                self.pool.length(generation.row),
            )
            parts.append(Part(generation, tokens, draft, turns, scored, outputs, length))
            output += outputs
        return parts

    def _burst_length(self, parts: list[Part]) -> int:
        if self.burst == 1 or self.drafter:
            return 1
        generations = [part.generation for part in parts]
        if any(not g.chunks or g.matcher or g.options.top_logprobs for g in generations):
            return 1
        limits = [min(self.scheduler.room(g), g.remaining) for g in generations]
        self.scheduler.free_cells(self.burst * len(parts))
        return int(min(self.burst, self.pool.free // len(parts), *limits))

    def _score(self, parts: list[Part], logits: Array) -> dict[int, Chunk]:
        """By output: the scores of prompt tokens, and the alternatives to drawn ones."""
        wanted: dict[int, tuple[int, int]] = {}
        for part in parts:
            generation, alternatives = part.generation, part.generation.options.top_logprobs
            first = generation.first_output + 1 + len(generation.scores)
            for index, output in enumerate(part.scored, first):
                wanted[output] = generation.tokens[index], max(alternatives, 1)
            wanted |= {turn.output: (0, alternatives) for turn in part.turns if alternatives}
        if not wanted:
            return {}
        tokens = np.full(len(logits), -1, np.int32)
        tokens[list(wanted)] = [token for token, _ in wanted.values()]
        most = MAX_ALTERNATIVES if any(count > 1 for _, count in wanted.values()) else 1
        own, best, ids = (
            np.asarray(x).tolist() for x in score(self.model.kernels, most, logits, tokens)
        )
        return {
            output: Chunk(
                "", token, own[output], tuple(zip(ids[output], best[output], strict=True))[:count]
            )
            for output, (token, count) in wanted.items()
        }

    def _commit(
        self, part: Part, draws: list[tuple[int, float, float]], scores: dict[int, Chunk]
    ) -> None:
        generation = part.generation
        generation.evaluated += len(part.tokens)
        generation.scores += [scores[output] for output in part.scored]
        length, reason = part.length + len(part.tokens), None
        error: JaxllmError | None = None
        if any(math.isnan(scores[output].logprob) for output in part.scored):
            return self.finish(generation, "error", ModelError(_NOT_NUMBERS))
        if not generation.pending and not generation.chunks:
            generation.mark(1)
            if generation.save_prompt:
                self._save(generation)
            reason = None if generation.limit else "length"

        taken = 0
        for taken, (token, logprob, mu) in enumerate(draws):
            if token < 0:
                reason = "error"
                error = ModelError(_NOT_NUMBERS) if math.isnan(logprob) else InputError(_NO_TOKEN)
                break
            steered = generation.options.numbers["mirostat"]
            top = scores[part.turns[taken].output].top if generation.options.top_logprobs else ()
            try:
                reason = generation.commit(Chunk("", token, logprob, top, mu if steered else None))
            except JaxllmError as failure:
                reason, error = "error", failure
            if reason or (part.draft and part.draft[taken : taken + 1] != [token]):
                break
        # Of the tokens evaluated ahead, those stay that were then drawn.
        generation.evaluated += taken
        if len(draws) > taken + 1:
            self.pool.truncate(generation.row, length + taken)
        if part.draft:
            generation.speculation.record(len(part.draft), taken)
            generation.drafted += len(part.draft)
            generation.accepted += taken
        if reason:
            self.finish(generation, reason, error)
        return None

    def _save(self, generation: Generation) -> None:
        if self.pool.length(generation.row):
            generation.saved = self.requests.save(generation, self.pool.snapshot(generation.row))


def _turns(generation: Generation, output: int, draft: list[int]) -> list[Turn]:
    """A turn for the next token, and one after each token of the draft that the grammar allows."""
    matcher = generation.matcher.fork() if generation.matcher and draft else generation.matcher
    turns = [Turn(generation, output, mask=matcher.mask() if matcher else None)]
    for token in draft:
        mask = turns[-1].mask
        if token in generation.end_tokens or (
            mask is not None and not mask[token // 32] >> token % 32 & 1
        ):
            break
        if matcher:
            try:
                matcher.accept(token)
                mask = matcher.mask()
            except JaxllmError:
                break  # if the model does draw this token, it meets the failure itself
        turns.append(Turn(generation, output + len(turns), token, mask))
    return turns
