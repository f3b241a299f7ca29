"""Matrix products on a TPU.

A step of the grid takes one tile of rows and one whole panel, which is fetched while the last is
multiplied. Quantized weights are widened only in the core's own memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.matrix import CODES, Matrix, decode, operand_type, product
from jaxllm.kernels.quantized import FORMATS
from jaxllm.kernels.tpu import schedule
from jaxllm.kernels.tpu.pallas import CORE_MEMORY, Interpret, Ref

_TILE_BYTES = 8 << 20
_LEAST_ROWS = 16
_CHUNK = 1024  # inputs that are widened and multiplied at once


def row_tiles(kind: str, inputs: int) -> list[int]:
    """The heights of tile that a product chooses from: the least that holds a step, if any does."""
    fitting = _TILE_BYTES // (inputs * jnp.dtype(operand_type(kind)).itemsize)
    return [_LEAST_ROWS, *(rows for rows in (32, 64, 128, 256, 512) if rows <= fitting)]


def multiply(
    x: Float[Array, "tokens inputs"],
    matrix: Matrix,
    bounds: Int[Array, " matrices+1"],
    interpret: Interpret,
) -> Float[Array, "tokens outputs"]:
    x = x.astype(operand_type(matrix.kind))
    (tokens, inputs), (matrices, panels, _, width) = x.shape, matrix.planes["low"].shape
    tiles = row_tiles(matrix.kind, inputs)
    rows = next((tile for tile in tiles if tile * matrices >= tokens), tiles[-1])
    visits = schedule.visits(bounds, tokens, rows)
    # A loop reads whole registers, so a chunk spans at least 8 rows of every plane.
    chunk = max(_CHUNK, 8 * FORMATS[matrix.kind].block) if matrix.kind in FORMATS else _CHUNK
    times = _product_in_equal_tiles if interpret else product

    def in_order(of_visits: Any, of_panels: Any) -> tuple[Any, Any]:
        """One matrix keeps its tile of rows while the panels go by. Experts share tiles, and a
        tile of results is written back only once, so their visits must follow each other.
        """
        return (of_visits, of_panels) if matrices == 1 else (of_panels, of_visits)

    def kernel(
        visits: Ref, x: Ref, planes: dict[str, Ref], out: Ref, factors: dict[str, Ref]
    ) -> None:
        index = pl.program_id(in_order(0, 1)[0])
        visit = schedule.Visits(*(ref[index] for ref in visits))
        row = visit.tile * rows + lax.broadcasted_iota(jnp.int32, out.shape, 0)
        out[...] = jnp.where(row >= visit.start, 0.0, out[...])

        def add_chunk(index: Array | int, sums: Array, size: int = chunk) -> Array:
            def part(length: int) -> pl.Slice | slice:
                step = chunk * length // inputs
                start = (
                    index * step if isinstance(index, int) else pl.multiple_of(index * step, step)
                )
                return pl.ds(start, size * length // inputs)

            some = {name: ref[part(ref.shape[0])] for name, ref in (planes | factors).items()}
            return sums + times(x[:, part(inputs)], _weights(matrix.kind, some).astype(x.dtype))

        @pl.when(visit.real_start < visit.real_end)
        def _() -> None:
            # Widened first, since narrower types are read only in larger steps.
            for name, ref in factors.items():
                ref[...] = _widened(planes[name][...])
            sums, (chunks, rest) = jnp.zeros(out.shape, jnp.float32), divmod(inputs, chunk)
            if chunks:
                sums = lax.fori_loop(0, chunks, add_chunk, sums)
            if rest:
                sums = add_chunk(chunks, sums, rest)
            out[...] = jnp.where((row >= visit.real_start) & (row < visit.real_end), sums, out[...])

    def place(*where: Ref) -> tuple[Array, Array, Array, Array]:
        (index, panel), visits = in_order(*where[:2]), where[2]
        busy = (visits.real_start[index] < visits.real_end[index]) | (matrices > 1)
        # A tile of padding stays on the last panel, so that nothing is fetched for it.
        return visits.tile[index], panel, visits.matrix[index], jnp.where(busy, panel, panels - 1)

    def panel_spec(plane: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *plane.shape[2:]), lambda *at: (*place(*at)[2:], 0, 0))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, panels * width), jnp.float32),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=in_order(len(visits.tile), panels),
            in_specs=[
                pl.BlockSpec((rows, inputs), lambda *at: (place(*at)[0], 0)),
                {name: panel_spec(plane) for name, plane in matrix.planes.items()},
            ],
            out_specs=pl.BlockSpec((rows, width), lambda *at: place(*at)[:2]),
            scratch_shapes=[
                {
                    name: tpu.VMEM(plane.shape[2:], jnp.float32)
                    for name, plane in matrix.planes.items()
                    if name not in CODES
                }
            ],
        ),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=in_order("arbitrary", "parallel"), vmem_limit_bytes=CORE_MEMORY
        ),
        interpret=interpret,
        name=f"linear_{matrix.kind}",
    )(visits, x, matrix.planes)[:, : matrix.outputs]


def _product_in_equal_tiles(
    x: Float[Array, "rows inputs"], weights: Float[Array, "inputs width"]
) -> Float[Array, "rows width"]:
    """For the interpreter: on a CPU, the order of XLA's sums depends on the number of rows."""

    def alone(tile: Array) -> Array:  # A loop of one turn is inlined, and would then be fused.
        return lax.optimization_barrier(product(*lax.optimization_barrier((tile, weights))))

    return lax.map(alone, x.reshape(-1, _LEAST_ROWS, x.shape[1])).reshape(len(x), -1)


def _weights(
    kind: str, planes: dict[str, Shaped[Array, "_ width"]]
) -> Float[Array, "inputs width"]:
    """What `matrix.expand` gives, by steps that keep to whole registers of 8 rows."""
    low = planes["low"]
    if kind not in FORMATS:
        return _widened(low) if kind == "f16" else low
    form, width = FORMATS[kind], low.shape[1]

    def signed_bytes(words: Array, group: int) -> Int[Array, "groups group width"]:
        flat = tpu.bitcast(words.reshape(-1, width), jnp.int8)
        return flat.astype(jnp.int32).reshape(-1, group, width)

    def fields(name: str, bits: int) -> Int[Array, "inputs width"]:
        words = planes[name]
        if bits >= 4:
            parts = [words] if bits == 8 else [words >> n & 0x0F0F0F0F for n in (0, 4)]
            return jnp.concatenate([signed_bytes(x, 4 * bits) for x in parts], 1).reshape(-1, width)
        copies = jnp.broadcast_to(words[:, None], (len(words), 8, width))
        place = lax.broadcasted_iota(jnp.int32, copies.shape, 1) * bits
        cut = signed_bytes(copies >> place.astype(jnp.uint32) & 0x01010101 * (2**bits - 1), 32)
        return cut[:, : 32 // bits].reshape(-1, width)

    def repeat(rows: Array, times: int) -> Float[Array, "inputs width"]:
        return jnp.broadcast_to(rows[:, None], (len(rows), times, width)).reshape(-1, width)

    codes = low.astype(jnp.int32) if form.floating else fields("low", form.low_bits)
    if "high" in planes:
        codes |= fields("high", form.bits - form.low_bits) << form.low_bits
    return decode(form, codes, planes, repeat)


def _widened(plane: Array) -> Float[Array, "..."]:
    """uint16 is float16's bits: the usual shortcut needs tiny floats, which TPUs flush."""
    if plane.dtype == jnp.float32:
        return plane
    bits = plane.astype(jnp.int32)
    if plane.dtype.itemsize == 1:
        return bits.astype(jnp.float32)
    size = bits & 0x7FFF
    bias = jnp.where(size < 0x7C00, 127 - 15 << 23, 255 - 31 << 23)
    normal = lax.bitcast_convert_type((size << 13) + bias, jnp.float32)
    value = jnp.where(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return jnp.where(bits > 0x7FFF, -value, value)
