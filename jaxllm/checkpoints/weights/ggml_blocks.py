"""GGML's quantized blocks, taken apart into the planes that the kernels read.

Each function takes [blocks, bytes], and gives the bytes of each plane.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxllm.checkpoints.weights.codes import (
    EACH_BYTE,
    Planes,
    assembled,
    code_planes,
    fields,
    plane,
    unwords,
    words,
)
from jaxllm.kernels.quantized import FORMATS, Quantized, largest_block, levels


def _factor_then_codes(blocks: np.ndarray) -> Planes:
    return {"d": blocks[:, :2], "low": blocks[:, 2:]}


def _q5_0(blocks: np.ndarray) -> Planes:
    tops = _bits(blocks[:, 2:6])
    return {"d": blocks[:, :2], "high": plane(words(tops), 1), "low": blocks[:, 6:]}


def _q4_k(blocks: np.ndarray) -> Planes:
    # Eight scales and eight mins of six bits: four of each whole, the others in two pieces.
    packed = words(blocks[:, 4:16])
    first = packed[:2] & 0x3F * EACH_BYTE
    last = fields(packed[2:], 4, run=1) | packed[:2] >> 2 & 0x30 * EACH_BYTE
    return {
        "d": blocks[:, :2],
        "dmin": blocks[:, 2:4],
        "scales": np.stack([first[0], last[0]], axis=1),
        "mins": np.stack([first[1], last[1]], axis=1),
        "low": plane(fields(words(blocks[:, -128:]), 4, run=8), 4),
    }


def _q5_k(blocks: np.ndarray) -> Planes:
    return _q4_k(blocks) | {"high": plane(fields(words(blocks[:, 16:48]), 1, run=8), 1)}


def _q6_k(blocks: np.ndarray) -> Planes:
    return {
        "low": plane(fields(words(blocks[:, :128]), 4, run=16), 4),
        "high": plane(fields(words(blocks[:, 128:192]), 2, run=8), 2),
        "scales": blocks[:, 192:208],
        "d": blocks[:, 208:],
    }


def _q4_1(blocks: np.ndarray) -> Planes:
    """GGML adds its offset, where the planes subtract theirs."""
    return {
        "d": blocks[:, :2],
        "dmin": blocks[:, 2:4].view(np.uint16) ^ 0x8000,
        "low": blocks[:, -16:],
    }


def _q5_1(blocks: np.ndarray) -> Planes:
    return _q5_0(blocks[:, 2:]) | _q4_1(blocks)


def _q2_k(blocks: np.ndarray) -> Planes:
    return {
        "scales": blocks[:, :16],
        "low": plane(fields(words(blocks[:, 16:80]), 2, run=8), 2),
        "d": blocks[:, 80:82],
        "dmin": blocks[:, 82:],
    }


def _q3_k(blocks: np.ndarray) -> Planes:
    packed = words(blocks[:, 96:108])
    scales = fields(packed[:2], 4, run=2) | fields(packed[2:], 2, run=1) << 4
    return {
        "high": plane(fields(words(blocks[:, :32]), 1, run=8), 1),
        "low": plane(fields(words(blocks[:, 32:96]), 2, run=8), 2),
        "scales": unwords(scales) - 32,
        "d": blocks[:, 108:],
    }


def _iq4_xs(blocks: np.ndarray) -> Planes:
    scales = _pieces(blocks[:, 4:8], 4) | _pieces(blocks[:, 2:4], 2) << 4
    return {"d": blocks[:, :2], "scales": scales - 32, "low": blocks[:, 8:]}


def _iq3_s(blocks: np.ndarray) -> Planes:
    """Nine bits pick four sizes from a grid. A level's code, with its bits flipped, is minus it."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    grid = np.searchsorted(levels("IQ3_S"), np.asarray(IQ3_S.grid)).astype(np.uint8)
    picks = _bits(blocks[:, 66:74]).astype(np.uint16) << 8 | blocks[:, 2:66]
    codes = grid.view(np.uint32).take(picks).view(np.uint8) ^ _bits(blocks[:, 74:106]) * 15
    scales = 2 * _pieces(blocks[:, 106:], 4) + 1
    return {"d": blocks[:, :2], "scales": scales, "low": plane(words(codes), 4)}


def _mxfp4(blocks: np.ndarray) -> Planes:
    return {"d": blocks[:, :1], "low": blocks[:, 1:]}


def _nvfp4(blocks: np.ndarray) -> Planes:
    """GGML's scales have no sign, and it reads NaN as zero. The levels are twice E2M1's values."""
    scales, codes = np.hsplit(blocks.reshape(-1, 36), [4])  # a factor may cover several of these
    return {
        "d": np.full(len(blocks), 0.5, np.float32),
        "scales": np.where(scales == 0x7F, 0, scales & 0x7F),
        "low": plane(fields(words(codes), 4, run=2), 4),
    }


# The rarer types are decoded by GGML's package, and their codes found again from the values.


def _quotients(name: str, blocks: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Each value over its group's step. Where that is zero, a quotient keeps the value's sign."""
    import gguf

    decoded = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(*steps.shape, -1)
    steps = steps[..., None]
    return np.divide(decoded, steps, out=np.copysign(1, decoded), where=steps != 0)


def _from_grid(name: str, blocks: np.ndarray) -> Planes:
    """A group's step is an odd multiple of an eighth of d, or of a quarter."""
    form = FORMATS[CONVERSIONS[name][0]]
    d: np.ndarray = blocks[:, :2].view(np.float16)
    if name == "IQ2_XXS":
        scales = blocks[:, 9::8] >> 4
    elif name == "IQ3_XXS":
        scales = blocks[:, 69::4] >> 4
    elif name == "IQ1_S":
        scales = blocks[:, 35::2] >> 4 & 7
    elif name == "IQ1_M":  # each of four words has four scales, and a quarter of d above them
        last, places = blocks[:, -8:].view(np.uint16), np.arange(4, dtype=np.uint16)
        scales = (last[..., None] >> 3 * places & 7).reshape(len(blocks), -1)
        d = np.bitwise_or.reduce(last >> 12 << 4 * places, 1, keepdims=True).view(np.float16)
    else:
        scales = _pieces(blocks[:, -8:], 4)
    d = d.astype(np.float32) / (4 if name == "IQ3_XXS" else 8)
    scales = (2 * scales + 1).astype(np.int8).repeat(256 // form.group // scales.shape[1], 1)
    table = levels(str(form.table))[: 2**form.bits].astype(np.float32)
    codes = np.searchsorted((table[1:] + table[:-1]) / 2, _quotients(name, blocks, d * scales))
    return {"d": d, "scales": scales} | code_planes(codes.astype(np.uint8), form)


def _ternary(name: str, blocks: np.ndarray) -> Planes:
    """As Q2_K, with every scale and min at one."""
    d = blocks[:, -2:].view(np.float16)
    codes = (_quotients(name, blocks, d) + 1).astype(np.uint8)
    factors: Planes = {"d": d, "dmin": d, "scales": np.full((len(blocks), 16), 0x11, np.uint8)}
    return factors | code_planes(codes, FORMATS["q2_k"])


def _pieces(data: np.ndarray, bits: int) -> np.ndarray:
    """The fields of each byte in turn, low first."""
    cut = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return cut.reshape(len(data), -1)


def _bits(data: np.ndarray) -> np.ndarray:
    return np.unpackbits(data.ravel(), bitorder="little").reshape(len(data), -1)


# For each GGML type, the smallest kind that holds its values exactly.
CONVERSIONS: dict[str, tuple[str, Callable[[np.ndarray], Planes]]] = {
    "Q8_0": ("q8_0", _factor_then_codes),
    "Q4_0": ("q4_0", _factor_then_codes),
    "Q5_0": ("q5_0", _q5_0),
    "Q4_1": ("q4_1", _q4_1),
    "Q5_1": ("q5_1", _q5_1),
    "Q2_K": ("q2_k", _q2_k),
    "Q3_K": ("q3_k", _q3_k),
    "Q4_K": ("q4_k", _q4_k),
    "Q5_K": ("q5_k", _q5_k),
    "Q6_K": ("q6_k", _q6_k),
    "IQ3_S": ("iq3_s", _iq3_s),
    "IQ4_NL": ("iq4_nl", _factor_then_codes),
    "IQ4_XS": ("iq4_xs", _iq4_xs),
    "MXFP4": ("mxfp4", _mxfp4),
    "NVFP4": ("nvfp4", _nvfp4),
    "IQ3_XXS": ("iq3_xxs", partial(_from_grid, "IQ3_XXS")),
    **{x: ("iq2", partial(_from_grid, x)) for x in ("IQ2_XXS", "IQ2_XS", "IQ2_S")},
    **{x: ("iq1", partial(_from_grid, x)) for x in ("IQ1_S", "IQ1_M")},
    **{x: ("q2_k", partial(_ternary, x)) for x in ("TQ1_0", "TQ2_0")},
}


def kind_of(ggml_type: str, inputs: int) -> str:
    kind = CONVERSIONS[ggml_type][0]
    return kind if kind in FORMATS else f"{kind}_g{largest_block(inputs)}"


def to_planes(rows: np.ndarray, ggml_type: str, inputs: int) -> Quantized:
    """Converts `rows`, which are [outputs, bytes] and hold `inputs` weights each."""
    kind = kind_of(ggml_type, inputs)
    blocks = rows.reshape(len(rows) * inputs // FORMATS[kind].block, -1)
    with np.errstate(all="ignore"):  # a factor that is not finite shows in the logits
        return assembled(kind, CONVERSIONS[ggml_type][1](blocks), inputs)
