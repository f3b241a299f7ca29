"""One step of the engine: plan, draft, evaluate, draw, commit."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from jaxllm import steps
from jaxllm.engine.alternatives import alternatives
from jaxllm.engine.batches import Run, make_batch
from jaxllm.engine.burst import UNWATCHED, burst_length, compiled_burst
from jaxllm.engine.capacity import free_tokens
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.generation import Generation
from jaxllm.engine.programs import make_room
from jaxllm.engine.requests import Requests
from jaxllm.engine.results import Chunk, Scored
from jaxllm.engine.samplers import Drawn, Samplers, Turn, unpack
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.scoring import score_targets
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
    length: int  # of its row before the step
    outputs: int  # how many of its last tokens need logits
    targets: dict[int, int]  # by output, the tokens to score


class Stepper:
    def __init__(
        self,
        model: Model,
        requests: Requests,
        scheduler: Scheduler[Generation],
        drafter: Drafter | None,
    ) -> None:
        self.model = model
        self.requests = requests
        self.scheduler = scheduler
        self.pool = scheduler.pool
        self.drafter = drafter
        self.burst = burst_length(model)
        rows, context = self.pool.cache.cells.shape
        vocab_size = model.config.vocab_size
        self.samplers = Samplers(model.kernels, requests.tokenizer, vocab_size, rows, context)

    def step(self) -> None:
        make_room()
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

        tops: dict[int, tuple] = {}
        if (rounds := self._burst_length(parts)) > 1:
            results = self._run_burst(batch, turns, rounds)
        else:
            results, tops = self._run_once(batch, parts, turns)
        places = {turn.output: place for place, turn in enumerate(turns)}
        for part in parts:
            if not part.generation.finished:
                outputs = [turn.output for turn in part.turns]
                draws = [drawn[places[output]] for drawn in results for output in outputs]
                self._commit(part, draws, [tops.get(x, ()) for x in outputs] * len(results))

    def _run_once(
        self, batch: steps.Batch, parts: list[Part], turns: list[Turn]
    ) -> tuple[list[list[Drawn]], dict[int, tuple]]:
        self.pool.cache, out = steps.step(self.model, self.pool.cache, batch, donate=True)
        drawn: list[Drawn] = []
        if turns:
            self.samplers.states, words = self.samplers.launch(
                self.samplers.states, out.logits, turns
            )
            status, fetched = self.pool.fetch(out.status, words)
            drawn = unpack(fetched)
        else:
            [status] = self.pool.fetch(out.status)
        out._replace(status=status).check()  # type: ignore[arg-type]
        wanted = {
            output: count
            for part in parts
            if (count := part.generation.options.top_logprobs)
            for output in (*part.targets, *(turn.output for turn in part.turns))
        }
        tops = alternatives(self.model.kernels, out.logits, wanted)
        self._score(parts, out.logits, tops)
        return [drawn], tops

    def _score(self, parts: list[Part], logits: Array, tops: dict[int, tuple]) -> None:
        targets = {output: token for part in parts for output, token in part.targets.items()}
        scores = score_targets(self.model.kernels, logits, targets)
        for part in parts:
            new = [Scored(token, *scores[x], tops.get(x, ())) for x, token in part.targets.items()]
            part.generation.scores += new
            if any(math.isnan(scored.logprob) for scored in new):
                self.finish(part.generation, "error", ModelError(_NOT_NUMBERS))

    def _run_burst(self, batch: steps.Batch, turns: list[Turn], rounds: int) -> list[list[Drawn]]:
        draws = self.samplers.prepare(turns, np.size(batch.outputs))
        ends = np.array(sorted(self.requests.tokenizer.end_tokens), np.int32)
        burst = compiled_burst(self.model.kernels)
        self.pool.cache, self.samplers.states, results, done = burst(
            self.model, self.pool.cache, batch, draws, self.samplers.states, ends, rounds
        )
        drawn, count = self.pool.fetch(results, done)
        return [unpack(words) for words in drawn[: int(count)]]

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
        spare = min(scheduler.batch_size - planned, scheduler.max_outputs - len(plan))
        scheduler.free_cells(planned + min(spare, len(decoding) * self.drafter.longest))
        return self.drafter.propose(
            decoding, scheduler, self.samplers, min(spare, self.pool.free - planned)
        )

    def _lay_out(
        self, plan: dict[Generation, int], drafts: dict[Generation, list[int]]
    ) -> list[Part]:
        parts, output = [], 0
        for generation, count in plan.items():
            skipped, due = generation.due_targets(count)
            turns: list[Turn] = []
            if count == generation.pending and generation.limit:
                skipped = min(skipped, count - 1)
                last = output + count - skipped - 1
                try:
                    turns = _turns(generation, last, drafts.get(generation, []))
                except JaxllmError as error:
                    self.finish(generation, "error", error)
                    continue
            tokens = generation.tokens[generation.evaluated : generation.evaluated + count]
            draft = [turn.after for turn in turns[1:]]
            length, outputs = self.pool.length(generation.row), count - skipped + len(draft)
            targets = dict(enumerate(due, output))
            parts.append(Part(generation, tokens, draft, turns, length, outputs, targets))
            output += outputs
        return parts

    def _burst_length(self, parts: list[Part]) -> int:
        """More than one step only for plain decodes, which need nothing from the host."""
        generations = [part.generation for part in parts]
        # A stop string is found on the host, and would waste the rest of a long burst.
        patience = 1 if any(g.watched or g.options.stop for g in generations) else UNWATCHED
        rounds = self.burst * patience // -(-len(parts) // free_tokens())
        if rounds < 2 or len(parts) < len(self.scheduler.running):
            return 1
        resting = (
            not p.draft and p.generation.speculation and p.generation.speculation.rest
            for p in parts
        )
        if self.drafter and not all(resting):
            return 1
        if any(
            not g.chunks or g.matcher or g.options.top_logprobs or g.hold_back for g in generations
        ):
            return 1
        limits = [min(self.scheduler.room(g), g.remaining) for g in generations]
        # It may end early, so it evicts nothing.
        return int(min(rounds, self.pool.free // len(parts), *limits))

    def _commit(self, part: Part, draws: list[Drawn], tops: list[tuple]) -> None:
        generation = part.generation
        generation.evaluated += len(part.tokens)
        length, reason = part.length + len(part.tokens), None
        error: JaxllmError | None = None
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
            try:
                reason = generation.commit(
                    Chunk("", token, logprob, tops[taken], mu if steered else None)
                )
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
        elif generation.speculation:
            generation.speculation.rest += taken
        if reason:
            self.finish(generation, reason, error)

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
