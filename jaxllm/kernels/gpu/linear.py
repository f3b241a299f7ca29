"""Matrix products on a GPU.

The inputs are cut into a few parts, by their number alone. Each part is one chain of tensor-core
steps, and the parts are added in order. With few tokens each part gets a program of its own, to
fill the device; with many, one program does them in turn. The sums are the same either way.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jaxllm.kernels import schedule
from jaxllm.kernels.accelerator import Interpret, Ref
from jaxllm.kernels.matrix import Matrix, operand_type, product
from jaxllm.kernels.quantized import FORMATS, Format

_MOST_PARTS = 4
_SMALLEST_PART = 512  # inputs
_ENOUGH_PROGRAMS = 256  # two for each multiprocessor of an H100


class _Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


_TILES = _Tile(16, 64, 4, 5), _Tile(64, 64, 4, 4), _Tile(128, 128, 8, 3)


def multiply(
    x: Float[Array, "tokens inputs"],
    matrix: Matrix,
    bounds: Int[Array, " matrices+1"],
    interpret: Interpret,
) -> Float[Array, "tokens outputs"]:
    (tokens, inputs), (matrices, panels, depth, width) = x.shape, matrix.planes["low"].shape
    form, dtype = FORMATS.get(matrix.kind), operand_type(matrix.kind)
    tiles = _TILES if dtype == jnp.bfloat16 else _TILES[:1]  # float32 has no tensor cores to feed
    tile = next((tile for tile in tiles if tokens <= tile.rows * matrices), tiles[-1])
    visits = schedule.visits(bounds, tokens, tile.rows)

    step = 128 * depth // inputs if form else 64  # rows of the plane `low`
    parts = min(max(inputs // _SMALLEST_PART, 1), _MOST_PARTS)
    steps = pl.cdiv(depth, step * parts)
    programs = pl.cdiv(tokens, tile.rows), panels * width // tile.columns
    spread = parts if programs[0] * programs[1] < _ENOUGH_PROGRAMS else 1

    def kernel(visits: Ref, x: Ref, planes: dict[str, Ref], out: Ref) -> None:
        visit = schedule.Visits(*(ref[pl.program_id(0)] for ref in visits))
        first_column, part = pl.program_id(1) * tile.columns, pl.program_id(2)
        panel, lane = lax.div(first_column, width), lax.rem(first_column, width)
        lanes = pl.multiple_of(lane, tile.columns) + jnp.arange(tile.columns)[None]
        rows = visit.tile * tile.rows + jnp.arange(tile.rows)[:, None]
        real = (rows >= visit.real_start) & (rows < visit.real_end)
        zeros = jnp.zeros((tile.rows, tile.columns), jnp.float32)

        def add_step(index: Array, sums: Array) -> Array:
            words = index * step + jnp.arange(step)
            inside = words < depth if parts * steps * step > depth else jnp.full(step, True)

            def read(name: str, plane_rows: Array) -> Array:
                ref = planes[name].at[visit.matrix, panel, plane_rows[:, None], lanes]
                return triton.load(ref, mask=inside[:, None], other=0)

            fields = _fields(form, read, words) if form else [read("low", words)]
            for field, weights in enumerate(fields):
                some = triton.load(x.at[field, rows, words[None]], mask=real & inside, other=0)
                sums += product(some.astype(dtype), weights.astype(dtype))
            return sums

        def sum_part(part: Array) -> Array:
            return lax.fori_loop(0, steps, lambda i, sums: add_step(part * steps + i, sums), zeros)

        def sum_parts() -> Array:
            if spread == parts:
                return sum_part(part)
            return lax.fori_loop(0, parts, lambda part, sums: sums + sum_part(part), zeros)

        sums = lax.cond(visit.real_start < visit.real_end, sum_parts, lambda: zeros)
        triton.store(
            out.at[part, rows, first_column + jnp.arange(tile.columns)[None]],
            jnp.where(real, sums, 0.0),
            mask=(rows >= visit.start) & (rows < visit.end),
        )

    # A few rows are rounded as they are read, which saves a launch.
    x = x if tile == _TILES[0] and not form else x.astype(dtype)
    sums = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((spread, tokens, panels * width), jnp.float32),
        grid=(len(visits.tile), programs[1], spread),
        compiler_params=triton.CompilerParams(num_warps=tile.warps, num_stages=tile.stages),
        interpret=interpret,
        name=f"linear_{matrix.kind}",
    )(visits, _by_field(x, form), matrix.planes)
    return functools.reduce(operator.add, sums)[:, : matrix.outputs]


def _by_field(
    x: Float[Array, "tokens inputs"], form: Format | None
) -> Float[Array, "fields tokens words"]:
    """Orders the inputs as `_fields` gives the weights, which is cheaper than the reverse."""
    if form is None:
        return x[None]
    halves = 1 if form.bits == 8 else 2
    cut = x.reshape(len(x), -1, halves, 4, 4)  # group, half of a byte, word, byte
    return cut.transpose(2, 4, 0, 1, 3).reshape(halves * 4, len(x), -1)


def _fields(
    form: Format, read: Callable[[str, Array], Array], words: Int[Array, " words"]
) -> Iterator[Float[Array, "words columns"]]:
    """The weights that stand at each place within some words of the plane `low`."""
    low, halves = read("low", words), 1 if form.bits == 8 else 2
    zero = form.zero
    if form.bits == 8:
        low, zero = low ^ jnp.uint32(0x80808080), 128

    def per(name: str, size: int, half: int) -> Array:
        """From a plane with one entry for `size` weights."""
        if size == 16:
            return read(name, lax.div(words, 4) * 2 + half)
        return read(name, lax.div(words, size // (4 * halves)))

    for half in range(halves):
        factor = per("d", form.block, half).astype(jnp.float32)
        if form.group < form.block:
            factor *= per("scales", form.group, half).astype(jnp.float32)
        if form.has_mins:
            offset = per("dmin", form.block, half).astype(jnp.float32)
            offset *= per("mins", form.group, half).astype(jnp.float32)
        if extra := form.bits % 4:
            place = (lax.rem(words, 4) + 4 * half) * extra % 8
            high = per("high", 32 // extra, half) >> place.astype(jnp.uint32)[:, None]
        for byte in range(4):
            codes = low >> 8 * byte + 4 * half & (1 << 8 // halves) - 1
            if extra:
                codes |= (high >> 8 * byte & (1 << extra) - 1) << 4
            # Setting the low bits of 2**23 is quicker than the GPU's conversion from integers.
            raised = lax.bitcast_convert_type(codes | 0x4B000000, jnp.float32)
            weights = (raised - (2**23 + zero)) * factor
            yield weights - offset if form.has_mins else weights
