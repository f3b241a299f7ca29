"""Attention on a TPU: a tile of queries against a block of keys, at one shape for any step.

Each block's keys, values and angles are copied into the core's memory while the last block is
summed. A group of entries that lie side by side takes one copy; any other takes one for each entry.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import AttentionParams, Placement, Pool
from jaxllm.kernels.matrix import product
from jaxllm.kernels.tpu import schedule
from jaxllm.kernels.tpu.pallas import CORE_MEMORY, Interpret, Ref
from jaxllm.kernels.xla.attention import UNSEEN

SPAN = 2048  # entries of a row that scalar memory holds at once
_BLOCK = 256
_GROUP = 16  # a page
_QUERIES = 16
_LANES = 128


def cell_shape(size: int) -> tuple[int, int]:
    """Rows of 128 that fill whole tiles, so that any one cell can be copied by itself."""
    rows = pl.cdiv(size, _LANES)
    return max(pl.next_power_of_2(rows), 2) if rows < 8 else schedule.round_up(rows, 8), _LANES


def attend(
    q: Float[Array, "tokens heads head_dim"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    params: AttentionParams,
    interpret: Interpret,
) -> Float[Array, "tokens heads head_dim"]:
    tokens, heads, head_dim = q.shape
    group, rope_dims, dtype = heads // kv_heads, params.rope.shape[1], keys.dtype
    rope = _pad(params.rope, 1, _LANES) if rope_dims else jnp.zeros((1, _LANES), jnp.float32)
    sources = [keys, values] + [rope.reshape(len(rope), -1, _LANES)] * bool(rope_dims)
    sources = [_pad(x, 0, _GROUP) if len(x) < _GROUP else x for x in sources]
    tables = [_marked(at.cells, len(sources[0])), _marked(at.pos, len(sources[-1]))]

    def kernel(
        scalars: Ref,
        q: Ref,
        angles: Ref,
        columns: Ref,
        tables: list[Ref],
        sources: list[Ref],
        out: Ref,
        entries: list[Ref],
        buffers: list[Ref],
        arrivals: Ref,
        peaks: Ref,
        totals: Ref,
        sums: Ref,
    ) -> None:
        seqs, column, run_ends, count = scalars
        base = pl.program_id(0) * _QUERIES
        stop = jnp.minimum(base + _QUERIES, count[0])
        newest = jnp.concatenate([columns[...]] * group)
        turns = jnp.concatenate([angles[...]] * group)
        queries = [_rotate(q[head], turns, rope_dims).astype(dtype) for head in range(kv_heads)]
        token = base + lax.broadcasted_iota(jnp.int32, newest.shape, 0) % _QUERIES
        out[...] = jnp.zeros_like(out)

        def attend_run(start: Array) -> Array:
            """Takes the tokens from `start` on that belong to one sequence."""
            end = jnp.minimum(run_ends[start], stop)
            seq, last = seqs[start], column[end - 1]
            first = jnp.maximum(column[start] - params.window + 1, 0) if params.window else 0
            low, high = first // _BLOCK, last // _BLOCK + 1

            def for_groups(block: Array, act: Callable[[Array, Array], None]) -> None:
                groups = jnp.minimum(last - block * _BLOCK, _BLOCK - 1) // _GROUP + 1
                lax.fori_loop(0, groups, lambda i, _: act(block, i * _GROUP), None)

            def copy(which: int, block: Array, source: Ref, target: Ref, size: int) -> Ref:
                into = buffers[which].at[block % 2, pl.ds(target, size)]
                origin = sources[which].at[pl.ds(source, size)]
                return tpu.make_async_copy(origin, into, arrivals.at[block % 2, which])

            def fetch_group(block: Array, offset: Array) -> None:
                place = block * _BLOCK % SPAN + offset
                for table, users in zip(entries, (range(2), range(2, len(sources))), strict=True):
                    _gather(table, place, offset, [partial(copy, i, block) for i in users])

            def await_group(block: Array, offset: Array) -> None:
                for which in range(len(sources)):
                    copy(which, block, 0, offset, _GROUP).wait()

            def fetch(block: Array) -> None:
                @pl.when((block == low) | (block * _BLOCK % SPAN == 0))
                def _() -> None:
                    span = block * _BLOCK // SPAN
                    tpu.sync_copy([table.at[seq, span] for table in tables], entries)

                for_groups(block, fetch_group)

            def add_block(block: Array) -> None:
                for_groups(block, await_group)
                k, v, *turns = (
                    x[block % 2].reshape(_BLOCK, -1).astype(jnp.float32) for x in buffers
                )
                index = block * _BLOCK + lax.broadcasted_iota(jnp.int32, (1, _BLOCK), 1)
                seen = (index <= newest) & (index <= last)
                if params.window:
                    seen &= index > newest - params.window
                # Past the row's end lies anything, and zero times infinity is NaN.
                listed = block * _BLOCK + lax.broadcasted_iota(jnp.int32, (_BLOCK, 1), 0) <= last
                for head in range(kv_heads):
                    lanes = slice(head * head_dim, (head + 1) * head_dim)
                    key = _rotate(k[:, lanes], turns[0], rope_dims) if turns else k[:, lanes]
                    scores = product(queries[head], key.astype(dtype), transposed=True)
                    scores *= params.scale
                    if params.cap:
                        scores = jnp.tanh(scores / params.cap) * params.cap
                    scores = jnp.where(seen, scores, UNSEEN)
                    peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
                    weights = jnp.where(seen, jnp.exp(scores - peak), 0.0)
                    decay, value = jnp.exp(peaks[head] - peak), jnp.where(listed, v[:, lanes], 0.0)
                    mixed = product(weights.astype(dtype), value.astype(dtype))
                    totals[head] = totals[head] * decay + weights.sum(1, keepdims=True)
                    peaks[head], sums[head] = peak, sums[head] * decay + mixed

            def advance(block: Array, _: None) -> None:
                pl.when(block < high)(lambda: fetch(block))
                pl.when(block > low)(lambda: add_block(block - 1))

            peaks[...] = jnp.full_like(peaks, UNSEEN)
            totals[...], sums[...] = jnp.zeros_like(totals), jnp.zeros_like(sums)
            lax.fori_loop(low, high + 1, advance, None)
            out[...] = jnp.where(
                (token >= start) & (token < end), sums[...] / totals[...], out[...]
            )
            return end

        lax.while_loop(lambda start: start < stop, attend_run, base)

    def in_tiles(x: Array) -> Array:
        return _pad(x, 0, _QUERIES).reshape(-1, _QUERIES, *x.shape[1:])

    def tile_spec(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda i, _: (i, *[0] * (x.ndim - 1)))

    rows = kv_heads, group * _QUERIES
    grouped = in_tiles(q).swapaxes(1, 2).reshape(-1, *rows, head_dim)
    tiled = grouped, in_tiles(rope[at.pos[at.seq, at.column]]), in_tiles(at.column[:, None])
    in_memory = pl.BlockSpec(memory_space=pl.ANY)
    out = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(grouped.shape, jnp.float32),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(len(grouped),),
            in_specs=[*map(tile_spec, tiled), [in_memory] * 2, [in_memory] * len(sources)],
            out_specs=tile_spec(grouped),
            scratch_shapes=[
                [tpu.SMEM((1, SPAN), jnp.int32)] * 2,
                [tpu.VMEM((2, _BLOCK, *x.shape[1:]), x.dtype) for x in sources],
                tpu.SemaphoreType.DMA((2, len(sources))),
                *(tpu.VMEM((*rows, size), jnp.float32) for size in (1, 1, head_dim)),
            ],
        ),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel",), vmem_limit_bytes=CORE_MEMORY
        ),
        interpret=interpret,
        name="attention",
    )((at.seq, at.column, schedule.run_ends(at), at.real[None]), *tiled, tables, sources)
    out = out.reshape(-1, heads, _QUERIES, head_dim).swapaxes(1, 2)
    return out.reshape(-1, heads, head_dim)[:tokens]


def _marked(table: Int[Array, "sequences context"], size: int) -> Int[Array, "sequences spans 1 _"]:
    """Rows of indices below `size`. A group that is not one run has its first entry inverted."""
    groups = _pad(table, 1, SPAN, -1).reshape(len(table), -1, _GROUP)
    first, step = groups[..., :1], jnp.arange(_GROUP)
    run = ((groups == first + step) | (groups < 0)).all(-1, keepdims=True) & (
        first + _GROUP <= size
    )
    groups = groups.clip(0, size - 1)
    return jnp.where(run | (step > 0), groups, ~groups).reshape(len(table), -1, 1, SPAN)


def _gather(table: Ref, place: Array, offset: Array, copies: list[Callable[..., Ref]]) -> None:
    """Starts copying the group that a `_marked` table lists from `place` on."""

    def start(source: Array, target: Array, size: int) -> None:
        for copy in copies:
            copy(source, target, size).start()

    def start_one(i: Array, _: None) -> None:
        entry = table[0, place + i]
        start(jnp.maximum(entry, ~entry), offset + i, 1)

    first = table[0, place]
    pl.when(first >= 0)(lambda: start(first, offset, _GROUP))
    pl.when(first < 0)(lambda: lax.fori_loop(0, _GROUP, start_one, None))


def _rotate(x: Float[Array, "rows head_dim"], angles: Array, dims: int) -> Array:
    if not dims:
        return x
    half = dims // 2
    a, b, cos, sin = x[:, :half], x[:, half:dims], angles[:, :half], angles[:, half:dims]
    rest = [x[:, dims:]] if dims < x.shape[1] else []
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], 1)


def _pad(x: Array, axis: int, multiple: int, value: int = 0) -> Array:
    widths = [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)
