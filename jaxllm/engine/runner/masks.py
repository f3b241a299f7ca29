"""The grammar of every row, and the tokens that it allows in each draw."""

import contextlib

from jaxllm.engine.runner.samplers import PendingDraw
from jaxllm.engine.sequence import Sequence
from jaxllm.errors import JaxllmError
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.matcher import Matcher


class Masks:
    """Like a sampler, a matcher follows from a sequence's tokens, and so need never be saved."""

    def __init__(self, grammars: GrammarCompiler) -> None:
        self._grammars = grammars
        self._matchers: dict[int, tuple[Matcher, int]] = {}  # by row, with the tokens it has seen

    def forget(self, row: int) -> None:
        self._matchers.pop(row, None)

    def draws(self, sequence: Sequence, output: int, draft: list[int]) -> list[PendingDraw]:
        """One for the next token, and one after each token of the draft that could be drawn."""
        matcher = self._caught_up(sequence)
        due = [PendingDraw(sequence, output, mask=matcher.mask() if matcher else None)]
        matcher = matcher.fork() if matcher and draft else None
        # If the model does draw a token at which the grammar fails, the next step reports that.
        with contextlib.suppress(JaxllmError):
            for token in draft:
                if token in sequence.request.end_tokens:
                    break
                if matcher:
                    matcher.accept(token)
                mask = matcher.mask() if matcher else None
                due.append(PendingDraw(sequence, output + len(due), token, mask))
        return due

    def _caught_up(self, sequence: Sequence) -> Matcher | None:
        if not (grammar := sequence.request.options.grammar):
            return None
        known = self._matchers.get(sequence.row)
        matcher, seen = known or (self._grammars.matcher(grammar), sequence.request.grammar_start)
        for token in sequence.tokens[seen:]:
            matcher.accept(token)
        self._matchers[sequence.row] = matcher, len(sequence.tokens)
        return matcher
