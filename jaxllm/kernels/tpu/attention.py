"""Attention on a TPU: an online softmax over blocks of keys, counted from the start of the row.

Decoding tokens take one call of the kernel, in tiles of one query, and the others a second call,
in tiles of 16. A block that a query cannot see multiplies its sums by one and adds zero, so the
tile does not show in the result.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.interface import AttentionParams, Placement, Pool
from jaxllm.kernels.matrix import product
from jaxllm.kernels.tpu import schedule
from jaxllm.kernels.tpu.pallas import CORE_MEMORY, LANES, SUBLANES, Interpret, Ref, padded
from jaxllm.kernels.tpu.pipeline import BLOCK, Pipeline, Sources
from jaxllm.kernels.xla.attention import UNSEEN

_QUERIES = 16


class _Tiles(NamedTuple):
    """A tile has a row for each of its tokens and each query head of one KV head."""

    q: Float[Array, "tiles kv_heads rows head_dim"]
    angles: Float[Array, "tiles rows _"]
    column: Int[Array, "tiles rows 1"]


def cell_shape(size: int) -> tuple[int, int]:
    """Rows of 128 that fill whole tiles, so that any one cell can be copied by itself."""
    rows = pl.cdiv(size, LANES)
    if rows < SUBLANES:
        return max(pl.next_power_of_2(rows), 2), LANES
    return rows + -rows % SUBLANES, LANES


def attend(
    q: Float[Array, "tokens heads head_dim"],
    keys: Pool,
    values: Pool,
    kv_heads: int,
    at: Placement,
    params: AttentionParams,
    interpret: Interpret,
) -> Float[Array, "tokens heads head_dim"]:
    call = partial(_attend, Sources.of(keys, values, params.rope, at), kv_heads, params, interpret)
    # A step puts its decoding tokens first, so there is no need to make tiles of one of the rest.
    first, token = min(len(q), len(at.cells)), jnp.arange(len(q))
    decoding = schedule.alone(at) & (token < first)
    head = at._replace(seq=at.seq[:first], column=at.column[:first])
    out = padded(call(q[:first], head, decoding[:first], 1), 0, len(q))
    if len(q) == 1:
        return out
    others = call(q, at, ~decoding & (token < at.real), _QUERIES)
    return jnp.where(decoding[:, None, None], out, others)


def _attend(
    sources: Sources,
    kv_heads: int,
    params: AttentionParams,
    interpret: Interpret,
    q: Float[Array, "tokens heads head_dim"],
    at: Placement,
    taken: Bool[Array, " tokens"],
    tile: int,
) -> Float[Array, "tokens heads head_dim"]:
    """The results of the tokens that are `taken`, and zeros for the rest."""
    tokens, heads, head_dim = q.shape
    group = heads // kv_heads

    def in_tiles(x: Array) -> Array:
        """From [tokens, ..., group, n] to [tiles, ..., rows, n], in whole registers."""
        x = jnp.moveaxis(padded(x, 0, tile).reshape(-1, tile, *x.shape[1:]), 1, -2)
        return padded(x.reshape(*x.shape[:-3], group * tile, -1), x.ndim - 3, SUBLANES)

    def tile_spec(x: Array) -> pl.BlockSpec:
        def place(piece: Array, pieces: schedule.Pieces, _: Ref) -> tuple:
            return pieces.start[piece] // tile, *[0] * (x.ndim - 1)

        return pl.BlockSpec((None, *x.shape[1:]), place)

    angles = sources.rope[at.pos[at.seq, at.column]].reshape(tokens, -1)
    tiles = _Tiles(
        in_tiles(q.reshape(tokens, kv_heads, group, head_dim)),
        *(in_tiles(jnp.repeat(x[:, None], group, 1)) for x in (angles, at.column[:, None])),
    )
    pieces, count = schedule.pieces(at, taken, tile, BLOCK, params.window)
    out = pl.pallas_call(
        partial(_kernel, params, tile),
        jax.ShapeDtypeStruct(tiles.q.shape, jnp.float32),
        grid_spec=tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(jnp.maximum(count, 1),),
            in_specs=[
                jax.tree.map(tile_spec, tiles),
                jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), sources),
            ],
            out_specs=tile_spec(tiles.q),
            scratch_shapes=[
                sources.buffers(),
                [tpu.VMEM((*tiles.q.shape[1:3], n), jnp.float32) for n in (1, LANES, head_dim)],
            ],
        ),
        # In order, since each piece starts the copies of the next.
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=CORE_MEMORY
        ),
        interpret=interpret,
        name=f"attention_{tile}",
    )(pieces, sources.resident(pieces), tiles, sources)
    out = out[:, :, : group * tile].reshape(-1, heads, tile, head_dim).swapaxes(1, 2)
    return jnp.where(taken[:, None, None], out.reshape(-1, heads, head_dim)[:tokens], 0.0)


def _kernel(
    params: AttentionParams,
    tile: int,
    pieces: Ref,
    resident: Ref,
    tiles: Ref,
    sources: Ref,
    out: Ref,
    buffers: Ref,
    softmax: list[Ref],
) -> None:
    """One piece: its tile of queries against each block of its row."""
    piece, (kv_heads, rows, head_dim) = pl.program_id(0), tiles.q.shape
    (peaks, totals, sums), dtype = softmax, sources.keys.dtype
    newest, length, rope_dims = tiles.column[...], pieces.length[piece], params.rope.shape[1]
    rotate = _rotation(tiles.angles[...], rope_dims)
    queries = [rotate(tiles.q[head]).astype(dtype) for head in range(kv_heads)]

    def add_block(first: Array, k: Array, v: Array, angles: Array) -> None:
        rotate = _rotation(angles, rope_dims)
        index = first + lax.broadcasted_iota(jnp.int32, (1, BLOCK), 1)
        seen = (index <= newest) & (index < length)
        if params.window:
            seen &= index > newest - params.window
        # Past the row's end lies anything, and zero times infinity is NaN.
        listed = first + lax.broadcasted_iota(jnp.int32, (BLOCK, 1), 0) < length
        for head in range(kv_heads):
            lanes = slice(head * head_dim, (head + 1) * head_dim)
            scores = product(queries[head], rotate(k[:, lanes]).astype(dtype), transposed=True)
            scores *= params.scale
            if params.cap:
                scores = jnp.tanh(scores / params.cap) * params.cap
            scores = jnp.where(seen, scores, UNSEEN)
            peak = jnp.maximum(peaks[head], scores.max(1, keepdims=True))
            weights = jnp.where(seen, jnp.exp(scores - peak), 0.0)
            decay, value = jnp.exp(peaks[head] - peak), jnp.where(listed, v[:, lanes], 0.0)
            mixed = product(weights.astype(dtype), value.astype(dtype))
            totals[head] = totals[head] * decay + (weights[:, :LANES] + weights[:, LANES:])
            peaks[head], sums[head] = peak, sums[head] * decay + mixed

    peaks[...] = jnp.full_like(peaks, UNSEEN)
    totals[...], sums[...] = jnp.zeros_like(totals), jnp.zeros_like(sums)
    Pipeline(sources, buffers, pieces, resident, piece, rope_dims > 0).for_each_block(add_block)
    # A register at a time, so that the only sum across lanes has one shape in any tile.
    for head, top in itertools.product(range(kv_heads), range(0, rows, SUBLANES)):
        some = head, pl.ds(top, SUBLANES)
        token = (top + lax.broadcasted_iota(jnp.int32, (SUBLANES, 1), 0)) % tile
        result = sums[some] / totals[some].sum(1, keepdims=True)
        # Earlier pieces have written the tile's earlier tokens, and later ones will write the rest.
        out[some] = jnp.where(token >= pieces.start[piece] % tile, result, out[some])


def _rotation(angles: Float[Array, "rows _"], dims: int) -> Callable[[Array], Array]:
    """Rope for a head, with factors at full width that are laid out once for all heads."""
    if not dims:
        return lambda x: x
    half = dims // 2
    cos, sin = angles[:, :half], angles[:, half:dims]
    cos, sin = jnp.concatenate([cos, cos], 1), jnp.concatenate([-sin, sin], 1)

    def rotate(x: Float[Array, "rows head_dim"]) -> Float[Array, "rows head_dim"]:
        turned = x[:, :dims] * cos + jnp.concatenate([x[:, half:dims], x[:, :half]], 1) * sin
        return jnp.concatenate([turned, x[:, dims:]], 1) if dims < x.shape[1] else turned

    return rotate
