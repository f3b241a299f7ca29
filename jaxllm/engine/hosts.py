"""What the hosts of one job tell each other.

Every host makes the same calls, and nothing that the engine decides depends on a clock or on the
host. So they stay in step, and need to speak only when requests come in and when results go out.
"""

import dataclasses
import json
from typing import Any

import numpy as np
import xxhash
from jax.experimental import multihost_utils

from jaxllm import errors
from jaxllm.engine.generation import Generation
from jaxllm.engine.results import Chunk, Scored
from jaxllm.steps import bucket

_PLAIN_RESULTS = ("tokens", "finish_reason", "times", "cached", "drafted", "accepted")


def exchange(message: Any) -> list[Any]:
    """Every host's message, the first host's first. All hosts must call it. Messages are JSON."""
    data = json.dumps(message).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.frombuffer(data.ljust(bucket(max(longest, 1024))), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def agree(generations: list[Generation]) -> None:
    """Gives every host the first one's seeds, and refuses requests that differ in anything else."""
    digest = xxhash.xxh3_128()
    for each in generations:
        settings = each.options.stored_settings() | {"seed": None, "watched": each.watched}
        request = each.fingerprint, each.tokens, each.targets, each.evaluated, each.limit, settings
        digest.update(json.dumps(request, sort_keys=True).encode())
    heard = exchange([digest.hexdigest(), [each.options.seed for each in generations]])
    first_digest, seeds = heard[0]
    if others := [str(host) for host, (theirs, _) in enumerate(heard) if theirs != first_digest]:
        raise errors.InputError(
            f"host {', '.join(others)} and host 0 were given different requests: "
            "every host needs the same model, call, prompts, options and prompt cache"
        )
    for generation, seed in zip(generations, seeds, strict=True):
        generation.options = dataclasses.replace(generation.options, seed=seed)


def share_results(generations: list[Generation]) -> None:
    """Finishes each generation that ran on other hosts with the result that it had there."""
    own = [(index, _result_of(each)) for index, each in enumerate(generations) if each.finished]
    for results in exchange(own):
        for index, result in results:
            if not generations[index].finished:
                _adopt(generations[index], **result)


def _result_of(generation: Generation) -> dict[str, Any]:
    error = generation.error
    return {name: getattr(generation, name) for name in _PLAIN_RESULTS} | {
        "chunks": generation.chunks,
        "scores": generation.scores,
        "stopped": generation.stream.stopped,
        "speculated": generation.speculation is not None,
        "error": error and (type(error).__name__, str(error)),
    }


def _adopt(
    generation: Generation,
    chunks: list,
    scores: list,
    stopped: str | None,
    speculated: bool,
    error: list[str] | None,
    **plain: Any,
) -> None:
    def with_tuples(item: Any) -> Any:
        return item._replace(top=tuple(map(tuple, item.top)))

    generation.chunks = [with_tuples(Chunk(*fields)) for fields in chunks]
    generation.scores = [with_tuples(Scored(*fields)) for fields in scores]
    generation.stream.stopped = stopped
    generation.speculation = speculated or None
    if error:
        generation.error = getattr(errors, error[0], errors.JaxllmError)(error[1])
    for name in _PLAIN_RESULTS:
        setattr(generation, name, plain[name])
