"""Quantized weights: codes, an optional table, factors and offsets, each in a plane of its own.

A weight is `d * scale * level - offset`, where a code's level is `code - zero`, its entry in a
table, or its value as an 8-bit float. Every plane is [..., outputs, n]:

| plane  | holds, for each output |
|--------|------------------------|
| low    | The codes' low bits, in uint32 words. Byte b of a word belongs to code 4j+b.
|        |   8 bits: word j has one signed code in each byte. 8-bit floats are plain int8s.
|        |   4 bits: four words for 32 codes; word j has code 4j+b, and code 16+4j+b above it.
|        |   2 bits: a word for 16 codes, in bits 2j and 2j+1 of byte b.
| high   | The codes' other bits. Two are laid out as above. One: a word for 32 codes, in bit j.
| d      | A factor for each `block` of weights.
| scales | A further factor for each `group`.
| dmin   | Like d, for the offset.
| mins   | Like scales, for the offset; or an int8 zero point for each block.
"""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Int, Int8

Factor = Literal[
    "f16",
    "f32",
    "e8m0",  # a byte e that means 2^(e - 128)
    "divisor",  # a float32 that the scales are divided by
]
Scales = Literal[
    "none",
    "int8",
    "e4m3",  # 8-bit floats
    "nibbles",  # the scale in a byte's low half, and the min in its high half
]
Offsets = Literal[
    "none",
    "mins",  # dmin * min, or dmin alone if there are no scales
    "zeros",  # d * zero point
]
_FACTOR_TYPES = {"f16": "float16", "f32": "float32", "e8m0": "uint8", "divisor": "float32"}


class Format(NamedTuple):
    bits: int
    zero: int
    block: int
    group: int = 32  # weights that share one step, and whose products are summed as integers
    scales: Scales = "none"
    offsets: Offsets = "none"
    factor: Factor = "f16"
    table: str | None = None  # see `levels`
    floating: bool = False  # the codes are E4M3 floats

    @property
    def low_bits(self) -> int:
        return 8 if self.bits == 8 else 4 if self.bits >= 4 else 2

    def planes(self, inputs: int) -> dict[str, tuple[int, np.dtype]]:
        """The width and type of each plane, for rows of `inputs` weights."""
        word, byte = np.dtype("uint32"), np.dtype("int8")
        planes: dict[str, tuple[int, np.dtype]] = {
            "low": (inputs, byte) if self.floating else (inputs * self.low_bits // 32, word),
            "d": (inputs // self.block, np.dtype(_FACTOR_TYPES[self.factor])),
        }
        if high_bits := self.bits - self.low_bits:
            planes["high"] = (inputs * high_bits // 32, word)
        if self.scales != "none":
            planes["scales"] = (inputs // self.group, byte)
        if self.offsets == "mins":
            planes["dmin"] = planes["d"]
        if self.offsets == "mins" and self.scales == "int8":
            planes["mins"] = planes["scales"]
        if self.offsets == "zeros":
            planes["mins"] = (inputs // self.block, byte)
        return planes


BLOCKS = (32, 64, 128)
# These come with any of the BLOCKS, as in "int4_g128". A factor that covers more is repeated.
_ANY_BLOCK = {
    "int4": Format(4, 8, 0, factor="f32"),
    "uint4": Format(4, 0, 0, offsets="zeros", factor="f32"),
    "int8": Format(8, 0, 0, offsets="zeros", factor="f32"),
    "fp8": Format(8, 0, 0, factor="f32", floating=True),
    "nvfp4": Format(4, 0, 0, 16, "e4m3", factor="f32", table="e2m1"),
    "nvfp4div": Format(4, 0, 0, 16, "e4m3", factor="divisor", table="e2m1"),
}
FORMATS = {
    "q8_0": Format(8, 0, 32),
    "q4_0": Format(4, 8, 32),
    "q5_0": Format(5, 16, 32),
    "q4_1": Format(4, 0, 32, offsets="mins"),
    "q5_1": Format(5, 0, 32, offsets="mins"),
    "q2_k": Format(2, 0, 256, 16, "nibbles", "mins"),
    "q3_k": Format(3, 4, 256, 16, "int8"),
    "q4_k": Format(4, 0, 256, 32, "int8", "mins"),
    "q5_k": Format(5, 0, 256, 32, "int8", "mins"),
    "q6_k": Format(6, 32, 256, 16, "int8"),
    "iq1": Format(3, 0, 256, 16, "int8", factor="f32", table="IQ1_S"),
    "iq2": Format(3, 0, 256, 16, "int8", factor="f32", table="IQ2_S"),
    "iq3_xxs": Format(4, 0, 256, 32, "int8", factor="f32", table="IQ3_XXS"),
    "iq3_s": Format(4, 0, 256, 32, "int8", table="IQ3_S"),
    "iq4_nl": Format(4, 0, 32, table="IQ4_NL"),
    "iq4_xs": Format(4, 0, 256, 32, "int8", table="IQ4_NL"),
    "mxfp4": Format(4, 0, 32, factor="e8m0", table="e2m1"),
} | {f"{name}_g{n}": form._replace(block=n) for name, form in _ANY_BLOCK.items() for n in BLOCKS}
# One kind for each kernel, for the checks that try them all.
DISTINCT = tuple(kind for kind in FORMATS if not kind.endswith(("_g32", "_g64")))


def largest_block(*sizes: int) -> int | None:
    """That divides all of `sizes`."""
    return max((n for n in BLOCKS if not any(size % n for size in sizes)), default=None)


def without_block(kind: str) -> str:
    return kind.partition("_g")[0]


@functools.cache
def levels(table: str) -> Int8[np.ndarray, "16"]:
    """What each code stands for, in whole numbers. GGML's tables come from its own package."""
    if table == "e2m1":
        every = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)
        return (2 * every.astype(np.float32)).astype(np.int8)
    from gguf import quants

    own = getattr(quants, table)
    if table == "IQ4_NL":
        return np.array(own.kvalues, np.int8)
    sizes = np.array(own.grid_map)
    if table == "IQ1_S":  # whose grid is moved up or down by `delta`
        sizes = sizes / own.delta + 1
    ascending = np.unique([sizes, -sizes]).astype(np.int8)
    return np.pad(ascending, (0, 16 - len(ascending)), "edge")


@dataclass(frozen=True)
class Quantized:
    """A quantized tensor on the host. With an `order`, its column i multiplies input `order[i]`."""

    kind: str
    planes: dict[str, np.ndarray]
    order: Int[np.ndarray, "*stack 1 inputs"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        *outputs, blocks = self.planes["d"].shape
        return (*outputs, blocks * FORMATS[self.kind].block)


Tensor = np.ndarray | Quantized
