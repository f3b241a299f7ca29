"""Plans the two launches of a matrix product. See linear.cuh."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm import asserts
from jaxllm.kernels.cuda import tiles
from jaxllm.kernels.cuda.driver import Card
from jaxllm.kernels.cuda.launch import Buffer, Launch, ceil_div, run, template
from jaxllm.kernels.cuda.layout import PANEL
from jaxllm.kernels.cuda.rows import sum_bytes, sum_threads
from jaxllm.kernels.interface import Activated, Inputs, Normed
from jaxllm.kernels.matrix import Matrix

_PLACES = ("first", "second", "third")
_MOST_STAGES = 12
_BARRIER_BYTES = 1024  # with the padding that aligns a stage


def multiply(
    card: Card,
    fast: bool,
    x: Inputs,
    matrices: Sequence[Matrix],
    bounds: Int[Array, " bounds"],
    residual: Float[Array, "tokens outputs"] | None,
) -> list[Float[Array, "tokens _"]]:
    """The matrices are of one kind."""
    rows = x.x if isinstance(x, Normed | Activated) else x
    asserts.assert_type([rows, bounds], [jnp.float32, jnp.int32])
    (tokens, inputs), stack = rows.shape, len(bounds) - 1
    usual = tokens if stack == 1 else ceil_div(tokens, stack)
    tile = tiles.choose(card, fast, matrices[0].kind, usual, sum(m.outputs for m in matrices))

    results = [Buffer((tokens, matrix.outputs)) for matrix in matrices]
    row_tiles, steps = ceil_div(tokens, tile.rows), ceil_div(inputs, tile.depth)
    common: dict[str, Any] = {
        "prepared": Buffer((row_tiles * steps, tile.input_bytes), jnp.uint8),
        "bounds": bounds,
        "residual": residual,
        "matrices": stack,
        "inputs": inputs,
    }
    weights: dict[str, Any] = {}
    for place, matrix, out in zip(_PLACES[: len(matrices)], matrices, results, strict=True):
        asserts.assert_shape(list(matrix.planes.values()), (stack, None, None, PANEL))
        common |= {f"{place}.out": out, f"{place}.outputs": matrix.outputs}
        weights |= {f"{place}.{name}": plane for name, plane in sorted(matrix.planes.items())}

    pairs = row_tiles + stack - 1
    groups = sum(ceil_div(matrix.outputs, PANEL * tile.panels) for matrix in matrices)
    grid = min(pairs, tokens), groups
    resident, stages = _pipeline(card, tile, grid[0] * groups, steps)
    product = Launch(
        tile.header,
        template("Product", tile.name, stages, resident),
        grid,
        32 * (tile.warps + 2),
        common | weights | {"by_row": tokens < pairs or None},
        _shared_bytes(tile, stages),
    )
    return run(card, [_prepare(tile, x, tokens, inputs, common), product], results)


def _prepare(tile: tiles.Tile, x: Inputs, tokens: int, inputs: int, common: dict) -> Launch:
    function, threads, shared_bytes = "identity", 128, sum_bytes(64)
    parts = ceil_div(inputs, 8 * threads)
    own: dict[str, Any] = {"x": x}
    if isinstance(x, Activated):
        function, own = x.function, {"x": x.x, "factor": x.factor}
    elif isinstance(x, Normed):
        own = {"x": x.x, "norm.weight": x.weight, "norm.bias": x.bias, "norm.eps": float(x.eps)}
        parts, threads = 1, sum_threads(inputs)
        shared_bytes = sum_bytes(threads)
    settings = tile.input_bytes, threads, f"Function::{function}", isinstance(x, Normed)
    kernel = template("Prepare", tile.name, *settings)
    return Launch(tile.header, kernel, (tokens, parts), threads, common | own, shared_bytes)


def _pipeline(card: Card, tile: tiles.Tile, blocks: int, steps: int) -> tuple[int, int]:
    """How many blocks a core holds, and their stages: its shared memory is all loads in flight."""
    for resident in range(min(ceil_div(blocks, card.cores), tile.resident), 0, -1):
        spare = card.shared_bytes(resident) - _shared_bytes(tile, 0)
        if (stages := spare // (tile.input_bytes + tile.weight_bytes)) >= 3:
            break
    return resident, min(stages, _MOST_STAGES, max(steps, 2))


def _shared_bytes(tile: tiles.Tile, stages: int) -> int:
    return stages * (tile.input_bytes + tile.weight_bytes) + tile.own_bytes + _BARRIER_BYTES
