"""Plans the launches of attention. See attention.cuh."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm import asserts
from jaxllm.kernels.cells import cache_type_of, check_pools
from jaxllm.kernels.cuda.driver import Card
from jaxllm.kernels.cuda.launch import Buffer, Launch, ceil_div, run, template
from jaxllm.kernels.cuda.tiles import TYPES
from jaxllm.kernels.interface import AttentionParams, Placement, Pool

_KEYS = 64  # in a block
_TENSOR_HEADS = (*range(16, 128, 16), *range(128, 257, 32), 512, 576)
_LARGE_HEAD = 256  # above this, shared memory holds only a part of a block at a time
_MOST_PART_BYTES = 256 << 20


class QueryTile(NamedTuple):
    header: str
    name: str  # with {} for the shape
    rows: int
    threads: int
    shared_bytes: int
    resident: int
    passes: tuple[str, ...]  # when the blocks of a row are shared out


def attend(
    card: Card,
    fast: bool,
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "new kv_heads head_dim"],
    v: Float[Array, "new kv_heads value_dim"],
    keys: Pool,
    values: Pool,
    at: Placement,
    params: AttentionParams,
) -> list[Array]:
    (tokens, heads, head_dim), kv_heads, kind = q.shape, k.shape[1], cache_type_of(keys.dtype)
    (sequences, context), rope_dims = at.cells.shape, params.rope.shape[1]
    check_pools(k, v, keys, values)
    asserts.assert_type([q, k, v, params.rope], jnp.float32)

    # A step this short is most likely one token for each sequence.
    decoding = tokens <= max(sequences, 16)
    on_tensor_cores = fast and kind != "f32" and head_dim in _TENSOR_HEADS and not rope_dims % 16
    tile = (_tensor if on_tensor_cores else _chain)(card, kind, head_dim, decoding)
    group = max(n for n in range(1, tile.rows + 1) if heads // kv_heads % n == 0)
    shape = template("Shape", TYPES[kind], head_dim, rope_dims, group)

    pools = [keys, values]
    written = [
        Buffer(x.shape, x.dtype, x) for x, new in zip(pools, (k, v), strict=True) if new.size
    ]
    read = [*written, *pools[len(written) :]]
    arguments: dict[str, Any] = {"q": q, "k": k if k.size else None, "v": v if v.size else None}
    arguments |= {"rope": params.rope, "sinks": params.sinks, **at._asdict()}
    arguments |= {"out": Buffer(q.shape), "keys": read[0], "values": read[bool(values.size)]}
    arguments |= {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "context": context}
    arguments |= {"scale": float(params.scale), "window": params.window or None}
    arguments["cap"] = float(params.cap) if params.cap else None

    def attend_pass(name: str, grid: tuple[int, ...], **more: Any) -> Launch:
        kernel = template("Attend", shape, tile.name.format(shape), f"Pass::{name}", tile.resident)
        return Launch(tile.header, kernel, grid, tile.threads, arguments | more, tile.shared_bytes)

    store_grid = tokens, ceil_div(kv_heads, 2)
    launches = [Launch("attention.cuh", template("Store", shape), store_grid, 128, arguments)]
    groups, blocks = heads // group, ceil_div(context, _KEYS)
    shares = min(blocks, card.cores * tile.resident // (tokens * groups))
    part_bytes = 4 * (head_dim + 3)
    if decoding and shares > 1 and tokens * heads * blocks * part_bytes <= _MOST_PART_BYTES:
        parts = Buffer((tokens * heads, blocks, part_bytes), jnp.uint8)
        launches += [attend_pass(x, (tokens, groups, shares), parts=parts) for x in tile.passes]
        join, threads = (
            template("Join", shape, tile.name.format(shape)),
            32 * ceil_div(head_dim, 32),
        )
        grid = (tokens * heads,)
        launches.append(Launch(tile.header, join, grid, threads, arguments | {"parts": parts}))
    elif decoding:
        launches.append(attend_pass("walk", (tokens, groups)))
    else:
        most = tile.rows // group
        count = min(tokens, ceil_div(tokens, most) + sequences)
        launches.append(attend_pass("walk", (count, groups), starts=_tile_starts(at, most)))
    out, *pools[: len(written)] = run(card, launches, [arguments["out"], *written])
    return [out, *pools]


def _tensor(card: Card, kind: str, head_dim: int, decoding: bool) -> QueryTile:
    large = head_dim > _LARGE_HEAD

    def shared_bytes(rows: int) -> int:
        return (rows + (1 if large else 2) * _KEYS) * (2 * head_dim + 16)

    warps = 2 if large else 4  # with rows of their own
    rows = 16 * warps if shared_bytes(16 * warps) <= card.shared_bytes() else 8 * warps
    rows = 16 if decoding else rows
    name = template("TensorAttention", "{}", "BF16" if kind == "bf16" else "F16", rows, warps, 4)
    resident = 2 if head_dim <= 128 else 1
    size = 256 // resident, shared_bytes(rows)
    return QueryTile("tensor_attention.cuh", name, rows, *size, resident, ("parts",))


def _chain(card: Card, kind: str, head_dim: int, decoding: bool) -> QueryTile:
    held = _KEYS // 2 if head_dim > _LARGE_HEAD else _KEYS

    def shared_bytes(rows: int) -> int:
        return 4 * ((rows + held) * (32 * ceil_div(head_dim, 32) + 4) + rows * _KEYS)

    tallest = 16 if head_dim > _LARGE_HEAD else 32  # whose sums fit in registers
    rows = 8 if decoding or shared_bytes(tallest) > card.shared_bytes() else tallest
    name, passes = template("ChainAttention", "{}", rows // 8, held), ("peaks", "parts")
    resident = 2 if head_dim <= 128 else 1
    return QueryTile("chain_attention.cuh", name, rows, 256, shared_bytes(rows), resident, passes)


def _tile_starts(at: Placement, most: int) -> Int[Array, " tokens+1"]:
    """Cuts the tokens at every `most`, and where the sequence changes. XLA does it once a step."""
    places = jnp.arange(len(at.seq), dtype=jnp.int32)
    opens = ((places % most == 0) | (at.seq != jnp.roll(at.seq, 1))) & (places < at.real)
    ranks = jnp.where(opens, opens.cumsum() - 1, len(places) + 1)
    return jnp.full(len(places) + 1, at.real, jnp.int32).at[ranks].set(places, mode="drop")
