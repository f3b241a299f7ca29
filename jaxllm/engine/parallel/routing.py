"""Which copy of the model takes a request that arrives by itself. Only speed depends on it."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from jaxllm.engine.request import Request
from jaxllm.text.prefix import common_prefix

_Prompt = tuple[str, np.ndarray]  # a request's variant and tokens

_WORTH = 32  # cached tokens that make up for one more request on a replica


class Router:
    """It remembers the prompts that it has sent each way, and so never waits for an engine."""

    def __init__(self, replicas: int, slots: int) -> None:
        self._slots = slots
        # An engine keeps about two texts for each slot.
        self._prompts = [deque[_Prompt](maxlen=2 * slots) for _ in range(replicas)]
        self._order = list(range(replicas))  # least recently chosen first

    def choose(self, request: Request, busy: Sequence[int]) -> int:
        """The replica that holds its prefix, or else has the fewest unfinished requests, `busy`.

        None gets a whole batch ahead of another, however long a prefix all requests share.
        """
        if len(self._order) == 1:
            return 0
        tokens, full = np.array(request.tokens, np.int32), min(busy) + self._slots

        def merit(replica: int) -> tuple[int, bool]:
            """Among equals, one that has a whole prompt which this continues, however short."""
            alike = [x for variant, x in self._prompts[replica] if variant == request.variant]
            shared = [common_prefix(x, tokens) for x in alike]
            continues = any(count == len(x) for count, x in zip(shared, alike, strict=True))
            return max(shared, default=0) // _WORTH - busy[replica], continues

        chosen = max((x for x in self._order if busy[x] < full), key=merit)
        self.note(request, chosen)
        return chosen

    def note(self, request: Request, replica: int) -> None:
        """A prompt replaces those that it continues, as a conversation's next turn does."""
        tokens, known = np.array(request.tokens, np.int32), self._prompts[replica]
        others = [
            (v, x) for v, x in known if v != request.variant or common_prefix(x, tokens) < len(x)
        ]
        self._prompts[replica] = deque([*others, (request.variant, tokens)], known.maxlen)
        self._order = sorted(self._order, key=replica.__eq__)
