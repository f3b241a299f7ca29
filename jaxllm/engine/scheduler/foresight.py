"""Which shapes of step the running replies may meet, so that none must pause to compile."""

from jaxllm.engine.scheduler.lookahead import Lookahead
from jaxllm.engine.scheduler.plan import Coming
from jaxllm.engine.sequence import Sequence


def foresee(running: list[Sequence], lookahead: Lookahead, most_tokens: int) -> Coming:
    """All that may come, if someone waits for each token. A step decodes `most_tokens` at most.

    Otherwise a pause later costs no more than one now, so only the next shape is worth compiling.
    """
    going = [x for x in running if x.request.limit > 1]
    watched = any(x.request.interactive for x in going)
    sizes = buckets(min(len(going), most_tokens))  # as one after another ends
    if not watched:
        sizes = [] if lookahead.drafts else sizes[-1:]
    preferring = [lookahead.prefers_bursts(x) for x in going]
    steps, bursts, drafts = [] if all(preferring) else sizes, sizes if any(preferring) else [], []
    if lookahead.drafts and watched:
        tokens = len(going) * (1 + lookahead.drafts.longest)
        steps, drafts = buckets(min(tokens, most_tokens)), sizes
    return Coming(steps, bursts, drafts, edits=watched, swaps=watched and len(running) > 1)


def buckets(most: int) -> list[int]:
    """The powers of four that sizes from 1 to `most` are padded to."""
    return [size for size in (4**power for power in range(9)) if size // 4 < most]
