"""Quantized weights: GGML's number formats, with each field of a block in a plane of its own.

A weight is `d * scale * (code - zero) - dmin * min`. Every plane is [..., outputs, n]:

| plane  | type    | holds, for each output |
|--------|---------|------------------------|
| low    | uint32  | 8 bits: word j has the signed codes 4j..4j+3, one a byte. Otherwise four words
|        |         | for 32 codes: byte b of word j has code 4j+b in its low nibble, 16+4j+b above.
| high   | uint32  | 5 bits: a word for 32 codes; bit j of byte b is the top bit of code 4j+b.
|        |         | 6 bits: a word for 16 codes; bits 2j, 2j+1 of byte b top code 4j+b.
| d      | float16 | a factor for each `block` of weights
| scales | int8    | a further factor for each `group` (K types)
| dmin   | float16 | like d, for the offset (q4_k, q5_k)
| mins   | int8    | like scales, for the offset (q4_k, q5_k)
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Format(NamedTuple):
    bits: int
    zero: int
    block: int
    group: int
    has_mins: bool = False

    def planes(self, inputs: int) -> dict[str, tuple[int, np.dtype]]:
        """The width and type of each plane, for rows of `inputs` weights."""
        word, half, byte = np.dtype("uint32"), np.dtype("float16"), np.dtype("int8")
        planes: dict[str, tuple[int, np.dtype]] = {
            "low": (inputs // (4 if self.bits == 8 else 8), word),
            "d": (inputs // self.block, half),
        }
        if self.bits in (5, 6):
            planes["high"] = (inputs * (self.bits - 4) // 32, word)
        if self.group < self.block:
            planes["scales"] = (inputs // self.group, byte)
        if self.has_mins:
            planes |= {"dmin": planes["d"], "mins": planes["scales"]}
        return planes


FORMATS = {
    "q8_0": Format(bits=8, zero=0, block=32, group=32),
    "q4_0": Format(bits=4, zero=8, block=32, group=32),
    "q5_0": Format(bits=5, zero=16, block=32, group=32),
    "q4_k": Format(bits=4, zero=0, block=256, group=32, has_mins=True),
    "q5_k": Format(bits=5, zero=0, block=256, group=32, has_mins=True),
    "q6_k": Format(bits=6, zero=32, block=256, group=16),
}


@dataclass(frozen=True)
class Quantized:
    """A quantized tensor on the host."""

    kind: str
    planes: dict[str, np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        *outputs, blocks = self.planes["d"].shape
        return (*outputs, blocks * FORMATS[self.kind].block)


Tensor = np.ndarray | Quantized
