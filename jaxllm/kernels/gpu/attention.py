"""Attention on a GPU.

A row is cut into spans of a fixed number of keys. Each span is summed by itself, a block at a time,
and the spans are joined in order: by a second kernel when they ran side by side to fill the device,
else as they are made. Three things keep the bits the same at any size of tile. Scores are powers of
two and their peak is a whole number, so rescaling is exact, fused into an addition or not. Weights
are summed by the tensor cores, not across threads. And a key that is not seen adds exactly zero.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from jaxllm.kernels import schedule
from jaxllm.kernels.accelerator import Interpret, Ref
from jaxllm.kernels.interface import AttentionParams, Placement, Pool
from jaxllm.kernels.matrix import product
from jaxllm.kernels.xla.attention import UNSEEN

SPAN = 256
_BLOCK = 32
_SMALLEST = 16  # side of a tensor-core product
_FEW_TOKENS = 64
_ENOUGH_PROGRAMS = 512


class _Sums(NamedTuple):
    """Of the weights and the weighted values, both divided by `2**peak`."""

    peak: Float[Array, "*rows 1"]
    total: Float[Array, "*rows 1"]
    values: Float[Array, "*rows head_dim"]

    @classmethod
    def empty(cls, rows: int, head_dim: int) -> "_Sums":
        zeros = jnp.zeros((rows, 1), jnp.float32)
        return cls(zeros + UNSEEN, zeros, jnp.zeros((rows, head_dim), jnp.float32))

    def join(self, other: "_Sums") -> "_Sums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = _power_of_two(self.peak - peak), _power_of_two(other.peak - peak)
        return _Sums(peak, self.total * a + other.total * b, self.values * a + other.values * b)


def attend(
    q: Float[Array, "tokens heads head_dim"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    params: AttentionParams,
    interpret: Interpret,
) -> Float[Array, "tokens heads head_dim"]:
    (tokens, heads, head_dim), (sequences, context) = q.shape, at.cells.shape
    group, rope_dims, window = heads // kv_heads, params.rope.shape[1], params.window
    # Shapes do not tell a prompt from many decodes, but a wrong guess costs only time.
    small = tokens <= max(_FEW_TOKENS, sequences) or keys.dtype == jnp.float32
    rows = max(_SMALLEST if small else 128 if head_dim <= 128 else 64, _padded(group))
    tiles = _tiles(at, rows // group)
    slots = min(tokens, tokens // (rows // group) + sequences)
    spans = pl.cdiv(context, SPAN)
    lanes = min(pl.cdiv(_ENOUGH_PROGRAMS, slots * kv_heads), spans) if tokens <= _FEW_TOKENS else 1

    def kernel(tiles: Ref, q: Ref, keys: Ref, values: Ref, at: Ref, rope: Ref, out: Ref) -> None:
        kv_head, slot, lane = (pl.program_id(axis) for axis in range(3))
        starts, lengths, count = tiles

        def attend_tile(turn: Array, _: None) -> None:
            tile = count[0] - 1 - slot - turn * slots  # the longest first
            start, length = starts[tile], lengths[tile]
            seq, last = at.seq[start], at.column[start + length - 1]
            first = _oldest(at.column[start], window)
            row = jnp.arange(rows)[:, None]
            token, head = start + lax.div(row, group), kv_head * group + lax.rem(row, group)
            real = token < start + length
            source = jnp.where(real, token, start)
            newest = at.column[source]
            oldest = _oldest(newest, window)
            queries = _rotated(q, source, head, rope, at.pos[seq, newest], rope_dims, keys.dtype)

            def add_block(block: Array, sums: _Sums) -> _Sums:
                index = block * _BLOCK + jnp.arange(_BLOCK)
                # Past the row's end, reread its last cell: a stale infinity there would make NaN.
                within = jnp.minimum(index, last)[:, None]
                cells, pos = at.cells[seq, within], at.pos[seq, within]
                k = _rotated(keys, cells, kv_head, rope, pos, rope_dims, keys.dtype)
                scores = product(queries[0], k[0].T) + product(queries[1], k[1].T)
                seen = (index[None] >= oldest) & (index[None] <= newest)
                return _add(sums, scores, seen, _load(values, cells, kv_head), params)

            def sum_span(span: Array) -> _Sums:
                low, high = (
                    jnp.maximum(span * SPAN, first),
                    jnp.minimum(span * SPAN + SPAN - 1, last),
                )
                blocks = lax.div(low, _BLOCK), lax.div(high, _BLOCK) + 1
                wide = empty._replace(total=jnp.zeros((rows, _SMALLEST), jnp.float32))
                sums = lax.fori_loop(*blocks, add_block, wide)
                return sums._replace(total=sums.total.max(1, keepdims=True))

            def save(place: Array | int, sums: _Sums) -> None:
                for ref, value in zip(out, sums, strict=True):
                    columns = jnp.arange(value.shape[1])[None]
                    mask = real & (columns < ref.shape[-1])
                    triton.store(ref.at[place, token, head, columns], value, mask=mask)

            empty = _Sums.empty(rows, _padded(head_dim))
            low, high = lax.div(first, SPAN) + lane, lax.div(last, SPAN) + 1
            if lanes == 1:
                save(0, lax.fori_loop(low, high, lambda i, sums: sums.join(sum_span(i)), empty))
            else:

                def save_span(turn: Array, _: None) -> None:
                    save(low + turn * lanes, sum_span(low + turn * lanes))

                lax.fori_loop(0, pl.cdiv(high - low, lanes), save_span, None)

        lax.fori_loop(0, pl.cdiv(count[0] - slot, slots), attend_tile, None)

    places = 1 if lanes == 1 else spans, tokens, heads
    [sums] = pl.pallas_call(
        kernel,
        [_Sums(*(jax.ShapeDtypeStruct((*places, n), jnp.float32) for n in (1, 1, head_dim)))],  # type: ignore[arg-type]
        grid=(kv_heads, slots, lanes),
        compiler_params=triton.CompilerParams(num_warps=4 if small else 8, num_stages=3),
        interpret=interpret,
        name="attention",
    )(tiles, q, keys, values, at._replace(real=at.real[None]), params.rope if rope_dims else None)
    return _finish(sums, group, at, window, interpret)


def _finish(
    parts: _Sums, group: int, at: Placement, window: int | None, interpret: Interpret
) -> Float[Array, "tokens heads head_dim"]:
    """Joins each token's spans, if they were saved apart, and divides by the total weight."""
    places, tokens, heads, head_dim = parts.values.shape
    rows = pl.next_power_of_2(group)

    def kernel(count: Ref, column: Ref, parts: Ref, out: Ref) -> None:
        token, row = pl.program_id(0), jnp.arange(rows)[:, None]
        head = pl.program_id(1) * group + row
        read, real = jnp.minimum(head, heads - 1), token < count[0]

        def add_span(span: Array, sums: _Sums) -> _Sums:
            peak, total = (ref[span, token, read, 0] for ref in parts[:2])
            return sums.join(_Sums(peak, total, _load(parts.values, span, token, read)))

        low, high = (lax.div(i, SPAN) for i in (_oldest(column[token], window), column[token]))
        if places == 1:
            low = high = jnp.int32(0)
        empty = _Sums.empty(rows, _padded(head_dim))
        sums = lax.fori_loop(low, jnp.where(real, high + 1, low), add_span, empty)
        columns = jnp.arange(_padded(head_dim))[None]
        triton.store(
            out.at[token, head, columns],
            jnp.where(real, sums.values / sums.total, 0.0),
            mask=(row < group) & (columns < head_dim),
        )

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((tokens, heads, head_dim), jnp.float32),
        grid=(tokens, heads // group),
        compiler_params=triton.CompilerParams(num_warps=2, num_stages=2),
        interpret=interpret,
        name="attention_join",
    )(at.real[None], at.column, parts)


def _tiles(at: Placement, size: int) -> tuple[Int[Array, " _"], ...]:
    """Cuts the tokens into tiles of one sequence each: their starts, lengths and number."""
    tokens = jnp.arange(len(at.seq), dtype=jnp.int32)
    left = schedule.run_ends(at) - tokens
    leads = (tokens < at.real) & ((left % size == 0) | (tokens == 0) | (jnp.roll(left, 1) == 1))
    starts = jnp.argsort(~leads, stable=True).astype(jnp.int32)
    return starts, (left[starts] - 1) % size + 1, leads.sum(dtype=jnp.int32)[None]


def _add(sums: _Sums, scores: Array, seen: Array, v: Array, params: AttentionParams) -> _Sums:
    if params.cap:
        scores = jnp.tanh(scores * (params.scale / params.cap))
    scores = jnp.where(seen, scores * ((params.cap or params.scale) / math.log(2)), UNSEEN)
    peak = jnp.maximum(sums.peak, jnp.ceil(scores.max(1, keepdims=True)))
    weights = jnp.where(seen, jnp.exp2(scores - peak), 0.0).astype(v.dtype)
    decay, ones = _power_of_two(sums.peak - peak), jnp.ones((_BLOCK, _SMALLEST), v.dtype)
    total = sums.total * decay + product(weights, ones)
    return _Sums(peak, total, sums.values * decay + product(weights, v))


def _rotated(
    x: Ref, row: Array, head: Array, rope: Ref, pos: Array, rope_dims: int, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """Some heads, as two halves that rope pairs. What it does not turn is shared between them."""
    half, turning = x.shape[-1] // 2, rope_dims // 2
    index = jnp.arange(_padded(half))[None]
    first, second, turns = index, index + half, index < turning
    if 0 < turning < half:
        first = jnp.where(turns, index, index + turning)
        second = jnp.where(turns, index + turning, second)
    a, b = (
        triton.load(x.at[row, head, columns], mask=index < half, other=0).astype(jnp.float32)
        for columns in (first, second)
    )
    if turning:
        cos = triton.load(rope.at[pos, index], mask=turns, other=1.0)
        sin = triton.load(rope.at[pos, index + turning], mask=turns, other=0.0)
        a, b = a * cos - b * sin, b * cos + a * sin
    return a.astype(dtype), b.astype(dtype)


def _load(ref: Ref, *index: Array) -> Array:
    """Whole heads, padded with zeros."""
    columns = jnp.arange(_padded(ref.shape[-1]))[None]
    return triton.load(ref.at[*index, columns], mask=columns < ref.shape[-1], other=0)


def _oldest(newest: Array, window: int | None) -> Array:
    return jnp.maximum(newest - window + 1, 0) if window else jnp.zeros_like(newest)


def _power_of_two(exponent: Array) -> Array:
    """Exact, for whole numbers up to zero."""
    biased = jnp.maximum(exponent, -127.0).astype(jnp.int32) + 127
    return lax.bitcast_convert_type(biased << 23, jnp.float32)


def _padded(size: int) -> int:
    return max(pl.next_power_of_2(size), _SMALLEST)
