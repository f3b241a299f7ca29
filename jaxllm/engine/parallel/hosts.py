"""What the hosts of one job tell each other.

Every host makes the same calls, and nothing that its engine decides depends on a clock or on the
host: here a step waits for every mask. So they stay in step, and need to speak only when requests
come in and when results go out.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from jax.experimental import multihost_utils

from jaxllm import errors
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.engine.results import Chunk, Scored
from jaxllm.steps import bucket
from jaxllm.text.reply import Delta


def exchange(message: Any) -> list[Any]:
    """Every host's message, the first host's first. All hosts must call it. Messages are JSON."""
    data = json.dumps(message).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.frombuffer(data.ljust(bucket(max(longest, 1024))), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def agree(requests: list[Request], fingerprint: str) -> list[Request]:
    """Gives every host the first one's seeds, and refuses requests that differ in anything else."""
    digest = xxhash.xxh3_128(fingerprint.encode())
    for each in requests:
        settings = each.options.stored_settings() | {"seed": None, "interactive": each.interactive}
        sampler = each.transform and each.transform.record(), each.options.sampled_logprobs
        request = each.tokens, each.targets, each.evaluated, each.limit, settings, sampler
        digest.update(json.dumps([request, each.variant, each.pooling], sort_keys=True).encode())
    heard = exchange([digest.hexdigest(), [each.options.seed for each in requests]])
    first_digest, seeds = heard[0]
    if others := [str(host) for host, (theirs, _) in enumerate(heard) if theirs != first_digest]:
        raise errors.InputError(
            f"host {', '.join(others)} and host 0 were given different requests: "
            "every host needs the same model, call, prompts, options and prompt cache"
        )
    seeded = zip(requests, seeds, strict=True)
    return [replace(each, options=replace(each.options, seed=seed)) for each, seed in seeded]


def share_outputs(requests: list[Request], own: dict[int, Output]) -> list[Output]:
    """The output of every request, given by their indexes those that ran on this host."""
    heard = exchange([(index, _to_json(output)) for index, output in own.items()])
    fields = {index: output for outputs in heard for index, output in outputs}
    return [_from_json(request, **fields[index]) for index, request in enumerate(requests)]


def _to_json(output: Output) -> dict[str, Any]:
    error = output.error and (type(output.error).__name__, str(output.error))
    fields = {name: x for name, x in vars(output).items() if name != "request"}
    chunks = [(chunk, chunk.deltas) for chunk in output.chunks]
    return fields | {"chunks": chunks, "error": error, "fingerprint": str(output.fingerprint)}


def _from_json(request: Request, chunks: list, scores: list, error: Any, **plain: Any) -> Output:
    def with_tuples(item: Any) -> Any:
        return item._replace(top=tuple(map(tuple, item.top)))

    def chunk(fields: list, deltas: list) -> Chunk:
        made = with_tuples(Chunk(*fields))
        made.deltas = tuple(Delta(*x) for x in deltas)
        return made

    return Output(
        request,
        chunks=[chunk(*x) for x in chunks],
        scores=[with_tuples(Scored(*fields)) for fields in scores],
        error=error and getattr(errors, error[0], errors.JaxllmError)(error[1]),
        **plain,
    )
