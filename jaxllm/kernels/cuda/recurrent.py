"""Plans the launches of the short convolution and of the recurrence."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.kernels.cuda.driver import Card
from jaxllm.kernels.cuda.launch import Buffer, Launch, ceil_div, run, template
from jaxllm.kernels.interface import Placement
from jaxllm.kernels.interface.recurrent import QKV, Gates, Matrices, RecurrenceParams, Tails

# As in recurrent.cuh.
_COLUMNS, _TILE, _RATES = 16, 8, 8


def convolve(
    card: Card, x: Array, weight: Array, bias: Array | None, tails: Tails, at: Placement, silu: bool
) -> tuple[Array, Tails]:
    results = Buffer(x.shape), Buffer(tails.shape, overwrites=tails)
    width, channels = weight.shape
    arguments = _runs(at) | {"x": x, "weight": weight, "bias": bias, "channels": channels}
    arguments |= dict(zip(("out", "tails"), results, strict=True))
    kernel, grid = template("Convolve", width, silu), (len(x), ceil_div(channels, 256))
    out, tails = run(card, [Launch("recurrent.cuh", kernel, grid, 256, arguments)], results)
    return out, tails


def recurrence(
    card: Card, qkv: QKV, gates: Gates, states: Matrices, at: Placement, params: RecurrenceParams
) -> tuple[Array, Matrices]:
    q, k, v = qkv
    (tokens, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    results = Buffer(v.shape), Buffer(states.shape, overwrites=states)
    arguments = _runs(at) | {"q": q, "k": k, "v": v} | gates._asdict()
    arguments |= {name: float(x) for name, x in params._asdict().items()}
    arguments |= {"heads": heads, "key_heads": key_heads, "value_dim": value_dim}
    arguments |= dict(zip(("out", "states"), results, strict=True))
    arguments["rates"] = Buffer((tokens, heads, _RATES))

    find = template("FindRates", key_dim), (tokens, ceil_div(heads, 8)), 128
    grid = heads * value_dim // _COLUMNS, min(tokens, len(states))
    recur = template("Recur", key_dim, gates.beta is not None), grid, 64
    shared_bytes = 2 * _TILE * 4 * (2 * key_dim + _COLUMNS + _RATES)
    launches = [
        Launch("recurrent.cuh", *find, arguments),
        Launch("recurrent.cuh", *recur, arguments, shared_bytes),
    ]
    out, states = run(card, launches, results)
    return out, states


def _runs(at: Placement) -> dict[str, Any]:
    """Sorts the tokens by sequence, by counting. XLA does it once a step."""
    places, sequences = jnp.arange(len(at.seq), dtype=jnp.int32), len(at.cells)
    seq = jnp.where(places < at.real, at.seq, sequences)
    place = (seq * len(seq) + places < (seq * len(seq) + places)[:, None]).sum(1, dtype=jnp.int32)
    order = jnp.zeros_like(places).at[place].set(places, unique_indices=True)
    opens = ((places == 0) | (seq[order] != jnp.roll(seq[order], 1))) & (places < at.real)
    runs = opens.cumsum(dtype=jnp.int32) - 1
    starts = jnp.full(len(places) + 1, at.real, jnp.int32)
    starts = starts.at[jnp.where(opens, runs, len(starts))].set(places, mode="drop")
    fields = {"order": order, "run": runs, "starts": starts, "seq": at.seq, "column": at.column}
    return {f"runs.{name}": x for name, x in (fields | {"real": at.real}).items()}
