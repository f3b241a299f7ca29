"""An engine's sequences, from their arrival to their end, and the states that they save."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from jaxllm.engine import saving
from jaxllm.engine.core import Core
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.scheduler.plan import Plan
from jaxllm.engine.scheduler.scheduler import Ending
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.texts import Text
from jaxllm.errors import JaxllmError
from jaxllm.files.prompt_cache import SavedState


class Roster:
    """Its methods are called under the engine's lock."""

    def __init__(self, inputs: InputProcessor) -> None:
        self.unfinished: dict[Output, Sequence] = {}
        self.saved = WeakKeyDictionary[Output, SavedState]()
        self._inputs = inputs

    def add(self, core: Core, requests: Iterable[tuple[Request, Text]]) -> list[Output]:
        sequences = [self._sequence(request, text) for request, text in requests]
        core.scheduler.waiting += sequences
        self.unfinished |= {sequence.output: sequence for sequence in sequences}
        return [sequence.output for sequence in sequences]

    def settle(self, core: Core, plan: Plan, endings: Mapping[Sequence, Ending]) -> None:
        """After a step, saves the prompts that it completed and finishes those that it ended."""
        for sequence in (each.sequence for each in plan.scheduled):
            request, done = sequence.request, sequence.evaluated
            first = len(sequence.output.chunks) <= 1  # A recurrent state can come back.
            if request.save_prompt and first and done == len(request.tokens):
                self._keep(core, sequence, replace(request, evaluated=done))
            if sequence in endings:
                self._finish(core, sequence, *endings[sequence])

    def fail(self, message: str) -> None:
        """Ends them all, without touching the core."""
        failed, self.unfinished = self.unfinished, {}
        for output in failed:
            output.end("error", JaxllmError(message))

    def abandon(self, core: Core, output: Output, error: JaxllmError | None, evict: bool) -> None:
        if sequence := self.unfinished.get(output):
            idle, row = core.scheduler.idle, sequence.row
            self._finish(core, sequence, "error" if error else "cancelled", error)
            if evict and row >= 0:  # A prefix that it only reused stays cached.
                kept = output.cached if idle.table.is_true_prefix(row) else 0
                for length, snapshot in idle.snapshots(row).items():
                    if length > kept and snapshot != row:
                        idle.evict(snapshot)
                idle.rewind(row, kept)

    def _finish(
        self, core: Core, sequence: Sequence, reason: str, error: JaxllmError | None
    ) -> None:
        try:
            if sequence.request.save_end and not error:
                self._keep(core, sequence, sequence.continuation())
        except BaseException as cause:  # A snapshot takes long enough for a second Ctrl-C.
            reason, error = "error", JaxllmError(f"saving failed: {cause!r}")
            raise
        finally:
            core.scheduler.finish(sequence, reason, error)
            del self.unfinished[sequence.output]

    def _keep(self, core: Core, sequence: Sequence, progress: Request) -> None:
        snapshot = sequence.snapshot if sequence.output.chunks else None  # if it lost its row
        if sequence.row >= 0 and core.scheduler.table.lengths[sequence.row]:
            snapshot = core.snapshot(sequence.row)
        if snapshot:
            self.saved[sequence.output] = saving.saved_state(self._inputs, progress, snapshot)

    def _sequence(self, request: Request, text: Text) -> Sequence:
        identity = self._inputs.identity
        if request.snapshot and request.made_for is not identity:  # an update came in between
            request = replace(request, snapshot=None, evaluated=0)
        return Sequence(request, text, identity.with_adapter(request.variant).lazy_fingerprint)
