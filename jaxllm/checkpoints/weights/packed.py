"""Quantized matrices as GPU libraries save them: rows of codes, and a grid of scales."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int32, UInt8

from jaxllm.checkpoints.weights import ORDERED, LazyTensor, by_row_chunks
from jaxllm.checkpoints.weights.codes import Planes, assembled
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor, largest_block

Read = Callable[[], Tensor]
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


class Unusable(Exception):
    """Tensors that do not fit together. The text goes on from the name of their type."""


class Grid(NamedTuple):
    """How a tensor of scales covers a matrix, or each of a stack. The last may cover less."""

    shape: tuple[int, ...]
    height: int
    width: int
    block: int  # of the kind that holds it

    @classmethod
    def of(
        cls, shape: tuple[int, ...], scales: tuple[int, ...], blocks: Iterable[tuple[int, int]]
    ) -> Self:
        """One scale for a matrix or a row, or one for each of some `blocks`."""
        *stack, outputs, inputs = shape
        if len(scales) == 2 * len(shape):  # ModelOpt leaves room for the blocks' own axes
            scales = scales[::2] if set(scales[1::2]) == {1} else scales
        for height, width in (outputs, inputs), (1, inputs), *blocks:
            counts = *stack, -(-outputs // height), -(-inputs // width)
            if len(scales) <= len(counts) and counts == scales + (1,) * (len(counts) - len(scales)):
                if not (block := largest_block(inputs, width)):
                    raise Unusable(f"with rows of {inputs}")
                return cls(shape, height, width, block)
        raise Unusable(f"with scales of shape {scales} for weights of {shape}")

    @property
    def columns(self) -> int:
        return -(-self.shape[-1] // self.width)

    def spread(self, scales: Tensor, dtype: DTypeLike) -> np.ndarray:
        """One for each output and block."""
        *stack, outputs, inputs = self.shape
        grid = np.asarray(scales).astype(dtype).reshape(math.prod(stack), -1, self.columns)
        grid = grid.take(np.arange(0, inputs, self.block) // self.width, 2)
        return grid.take(np.arange(outputs) // self.height, 1)


class Unpacked(NamedTuple):
    codes: UInt8[np.ndarray, "..."]  # row by row; of two in a byte, the first is the low one
    factors: Planes
    order: Int32[np.ndarray, " inputs"] | None = None  # in which to take the codes of a row


def lazy_matrix(kind: str, shape: tuple[int, ...], load: Callable[[], Unpacked]) -> LazyTensor:
    plain, rows = kind.removesuffix(ORDERED), math.prod(shape[:-1])

    def read() -> Tensor:
        codes, factors, order = load()
        narrow, codes = FORMATS[plain].bits == 4, codes.reshape(rows, -1)

        def convert(chunk: slice) -> Quantized:
            low = codes[chunk]
            if order is not None:
                low = pairs(nibbles(low).take(order, 1)) if narrow else low.take(order, 1)
            some = {name: plane.reshape(rows, -1)[chunk] for name, plane in factors.items()}
            return assembled(plain, some | {"low": _low_plane(low) if narrow else low}, shape[-1])

        whole = by_row_chunks(plain, shape, convert)
        return whole if order is None else replace(whole, order=order[None])  # type: ignore[type-var]

    return LazyTensor(kind, shape, read)


def integers(
    name: str,
    bits: int,
    grid: Grid,
    codes: Callable[[], np.ndarray],
    scales: Read,
    zeros: Callable[[], np.ndarray] | None,
    groups: Read | None,
    ordered: bool = True,
) -> LazyTensor:
    """Codes and zero points are unsigned; with no zero points, the middle code means zero.

    `groups` gives each input's group. If that may be any, the columns are sorted by it.
    """
    family = "int8" if bits == 8 else "uint4" if zeros else "int4"
    ordered = ordered and groups is not None and grid.columns > 1

    def load() -> Unpacked:
        factors = {"d": grid.spread(scales(), np.float32)}
        sign = 128 if bits == 8 else 0  # the planes hold signed bytes
        if family != "int4":
            points = grid.spread(zeros() ^ sign, np.uint8) if zeros else 0
            factors["mins"] = np.broadcast_to(points, factors["d"].shape).astype(np.uint8)
        usual = np.arange(grid.shape[-1]) // grid.width
        own = np.asarray(groups()) if groups else usual
        order = own.argsort(kind="stable").astype(np.int32) if ordered else None
        if (own if order is None else own[order]).tolist() != usual.tolist():
            raise ModelError(f"the g_idx of {name.rstrip('.')} does not fit the model's settings")
        return Unpacked(codes() ^ sign if sign else codes(), factors, order)

    return lazy_matrix(f"{family}_g{grid.block}{ORDERED * ordered}", grid.shape, load)


def eight_bit_floats(tensor: LazyTensor, name: str) -> UInt8[np.ndarray, "..."]:
    """The kernels would take E4M3's NaN for a number."""
    bits = np.asarray(tensor.read())
    if bits.max() == 0xFF or bits.view(np.int8).max() == 0x7F:
        raise ModelError(f"tensor {name} holds NaN")
    return bits


def nibbles(data: UInt8[np.ndarray, "rows _bytes"]) -> UInt8[np.ndarray, "rows _codes"]:
    wide = data.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def pairs(codes: UInt8[np.ndarray, "rows _codes"]) -> UInt8[np.ndarray, "rows _bytes"]:
    wide = codes.view(np.uint16)
    return (wide | wide >> 4).astype(np.uint8)


def _low_plane(data: UInt8[np.ndarray, "rows _bytes"]) -> UInt8[np.ndarray, " _all"]:
    """From neighbours in each byte, to codes that lie 16 apart."""
    first, second = data.view(np.uint64).reshape(-1, 2).T
    even = first & _LOW_NIBBLES | (second & _LOW_NIBBLES) << 4
    odd = first >> 4 & _LOW_NIBBLES | second & ~_LOW_NIBBLES
    return (odd.view(np.uint8).astype(np.uint16) << 8 | even.view(np.uint8)).view(np.uint8)
