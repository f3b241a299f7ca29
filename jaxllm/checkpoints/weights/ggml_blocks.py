"""GGML's quantized blocks, taken apart into the planes that the kernels read.

Codes are handled four at a time, one in each byte of a 32-bit word. Arrays of words are
[word of the block, block], so that every operation runs along the long axis.
"""

from collections.abc import Callable

import numpy as np

from jaxllm.kernels.quantized import FORMATS, Quantized

Planes = dict[str, np.ndarray]
_EACH_BYTE = 0x01010101


def _words(data: np.ndarray) -> np.ndarray:
    return data.view(np.uint32).T.copy()


def _unwords(words: np.ndarray) -> np.ndarray:
    return words.reshape(-1, words.shape[-1]).T.copy()


def _fields(words: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks codes stored so that each `run` of words holds 8 / bits runs of codes, low first."""
    blocks = words.shape[-1]
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    fields = words.reshape(-1, 1, run, blocks) >> shifts
    fields &= (2**bits - 1) * _EACH_BYTE
    return fields.reshape(-1, blocks)


def _low_plane(nibbles: np.ndarray) -> np.ndarray:
    halves = nibbles.reshape(-1, 2, 4, nibbles.shape[-1])
    return _unwords(halves[:, 0] | halves[:, 1] << 4)


def _high_plane(tops: np.ndarray, bits: int) -> np.ndarray:
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None]
    shifted = tops.reshape(-1, len(shifts), tops.shape[-1]) << shifts
    return _unwords(np.bitwise_or.reduce(shifted, axis=1))


def _q8_0_or_q4_0(blocks: np.ndarray) -> Planes:
    return {"d": blocks[:, :2], "low": blocks[:, 2:]}


def _q5_0(blocks: np.ndarray) -> Planes:
    tops = np.unpackbits(blocks[:, 2:6].ravel(), bitorder="little").reshape(-1, 32)
    return {"d": blocks[:, :2], "high": _high_plane(_words(tops), 1), "low": blocks[:, 6:]}


def _q4_k(blocks: np.ndarray) -> Planes:
    # Eight scales and eight mins of six bits: four of each whole, the others in two pieces.
    packed = _words(blocks[:, 4:16])
    first = packed[:2] & 0x3F * _EACH_BYTE
    last = _fields(packed[2:], 4, run=1) | packed[:2] >> 2 & 0x30 * _EACH_BYTE
    return {
        "d": blocks[:, :2],
        "dmin": blocks[:, 2:4],
        "scales": np.stack([first[0], last[0]], axis=1),
        "mins": np.stack([first[1], last[1]], axis=1),
        "low": _low_plane(_fields(_words(blocks[:, -128:]), 4, run=8)),
    }


def _q5_k(blocks: np.ndarray) -> Planes:
    return _q4_k(blocks) | {"high": _high_plane(_fields(_words(blocks[:, 16:48]), 1, run=8), 1)}


def _q6_k(blocks: np.ndarray) -> Planes:
    return {
        "low": _low_plane(_fields(_words(blocks[:, :128]), 4, run=16)),
        "high": _high_plane(_fields(_words(blocks[:, 128:192]), 2, run=8), 2),
        "scales": blocks[:, 192:208],
        "d": blocks[:, 208:],
    }


def _q3_k(blocks: np.ndarray) -> Planes:
    codes = _fields(_words(blocks[:, 32:96]), 2, run=8)
    codes |= _fields(_words(blocks[:, :32]), 1, run=8) << 2
    codes += (32 - 4) * _EACH_BYTE  # from Q3_K's zero to Q6_K's
    packed = _words(blocks[:, 96:108])
    scales = _fields(packed[:2], 4, run=2) | _fields(packed[2:], 2, run=1) << 4
    return {
        "low": _low_plane(codes & 0x0F * _EACH_BYTE),
        "high": _high_plane(codes >> 4 & 0x03 * _EACH_BYTE, 2),
        "scales": _unwords(scales).view(np.int8) - 32,
        "d": blocks[:, 108:],
    }


def _iq4_nl(blocks: np.ndarray) -> Planes:
    from gguf.quants import IQ4_NL

    indices = _unwords(_fields(_words(blocks[:, 2:]), 4, run=4)).view(np.uint8)
    return {"d": blocks[:, :2], "low": np.array(IQ4_NL.kvalues, np.int8)[indices]}


# For each GGML type, the kind that holds its values exactly.
CONVERSIONS: dict[str, tuple[str, Callable[[np.ndarray], Planes]]] = {
    "Q8_0": ("q8_0", _q8_0_or_q4_0),
    "Q4_0": ("q4_0", _q8_0_or_q4_0),
    "Q5_0": ("q5_0", _q5_0),
    "Q4_K": ("q4_k", _q4_k),
    "Q5_K": ("q5_k", _q5_k),
    "Q6_K": ("q6_k", _q6_k),
    "Q3_K": ("q6_k", _q3_k),
    "IQ4_NL": ("q8_0", _iq4_nl),
}


def to_planes(rows: np.ndarray, ggml_type: str, inputs: int) -> Quantized:
    """Converts `rows`, which are [outputs, bytes] and hold `inputs` weights each."""
    kind, split = CONVERSIONS[ggml_type]
    layout = FORMATS[kind]
    fields = split(rows.reshape(len(rows) * inputs // layout.block, -1))
    planes = {
        name: fields[name].view(dtype).reshape(len(rows), width)
        for name, (width, dtype) in layout.planes(inputs).items()
    }
    return Quantized(kind, planes)
