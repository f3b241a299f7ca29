"""From codes to the planes that hold them, and back to the weights' values.

Codes are handled four at a time, one in each byte of a 32-bit word. Arrays of words are
[word of the block, block], so that every operation runs along the long axis.
"""

import ml_dtypes
import numpy as np
from jaxtyping import Float32, Int8, UInt8, UInt32

from jaxllm.checkpoints.weights import by_row_chunks
from jaxllm.kernels.quantized import FORMATS, Format, Quantized, Tensor, levels

Planes = dict[str, np.ndarray]
Words = UInt32[np.ndarray, "_words blocks"]
EACH_BYTE = 0x01010101
_E4M3 = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_E4M3[-1] = 480  # as the kernels read it
_E4M3 = np.concatenate([_E4M3, -_E4M3])


def words(data: UInt8[np.ndarray, "blocks _bytes"]) -> Words:
    return data.view(np.uint32).T.copy()


def unwords(array: Words) -> UInt8[np.ndarray, "blocks _bytes"]:
    return array.reshape(-1, array.shape[-1]).T.copy().view(np.uint8)


def fields(array: Words, bits: int, run: int) -> Words:
    """Unpacks codes stored so that each `run` of words holds 8 / bits runs of codes, low first."""
    blocks = array.shape[-1]
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    cut = array.reshape(-1, 1, run, blocks) >> shifts
    cut &= (2**bits - 1) * EACH_BYTE
    return cut.reshape(-1, blocks)


def plane(codes: Words, bits: int) -> UInt8[np.ndarray, "blocks _bytes"]:
    """Packs codes, or parts of them, of no more than `bits` each."""
    shifts = np.arange(0, 8, bits, dtype=np.uint32)[:, None, None]
    shifted = codes.reshape(-1, len(shifts), _run(bits), codes.shape[-1]) << shifts
    return unwords(np.bitwise_or.reduce(shifted, axis=1))


def code_planes(codes: UInt8[np.ndarray, "..."], form: Format) -> Planes:
    """`low`, and `high` if the codes need it."""
    whole, high_bits = words(codes.reshape(-1, 32)), form.bits - form.low_bits
    if not high_bits:
        return {"low": plane(whole, form.low_bits)}
    low = plane(whole & (2**form.low_bits - 1) * EACH_BYTE, form.low_bits)
    high = plane(whole >> form.low_bits & (2**high_bits - 1) * EACH_BYTE, high_bits)
    return {"low": low, "high": high}


def assembled(kind: str, parts: Planes, inputs: int) -> Quantized:
    """From each plane's bytes, in any shape."""
    layout = FORMATS[kind].planes(inputs).items()
    return Quantized(kind, {name: parts[name].view(x).reshape(-1, n) for name, (n, x) in layout})


def levels_of(tensor: Quantized) -> Int8[np.ndarray, "*outputs inputs"]:
    """The whole number that each code stands for, or the bits of an 8-bit float."""
    form = FORMATS[tensor.kind]
    if form.bits == 8:
        return tensor.planes["low"].view(np.int8)

    def part(name: str, bits: int) -> Words:
        return fields(words(tensor.planes[name].reshape(-1, bits)), bits, _run(bits))

    whole = part("low", form.low_bits)
    if high_bits := form.bits - form.low_bits:
        whole |= part("high", high_bits) << form.low_bits
    codes = unwords(whole).reshape(tensor.shape)
    return levels(form.table).take(codes) if form.table else codes.view(np.int8) - form.zero


def values(tensor: Tensor) -> Float32[np.ndarray, "..."]:
    """Any tensor's weights as floats, with the inputs in their own order."""
    if not isinstance(tensor, Quantized):
        return np.asarray(tensor, np.float32)
    rows = {name: x.reshape(-1, x.shape[-1]) for name, x in tensor.planes.items()}

    def some(chunk: slice) -> np.ndarray:
        with np.errstate(all="ignore"):
            return _values(Quantized(tensor.kind, {name: x[chunk] for name, x in rows.items()}))

    whole = np.asarray(by_row_chunks("float32", tensor.shape, some))
    return whole if tensor.order is None else np.take_along_axis(whole, tensor.order.argsort(), -1)


def _values(tensor: Quantized) -> Float32[np.ndarray, "outputs inputs"]:
    form = FORMATS[tensor.kind]
    # Each plane as [block, group, weight].
    planes = {name: x.reshape(tensor.planes["d"].size, -1, 1) for name, x in tensor.planes.items()}
    steps, scales = planes["d"].astype(np.float32), planes.get("scales")
    if form.factor == "e8m0":
        steps = np.ldexp(np.float32(1), planes["d"].astype(np.int32) - 128)
    if scales is not None:
        if form.scales == "nibbles":
            scales, planes["mins"] = scales & 15, scales >> 4 & 15
        scales = _E4M3[scales] if form.scales == "e4m3" else scales
        steps = scales / steps if form.factor == "divisor" else steps * scales
    numbers = levels_of(tensor).reshape(len(steps), -1, form.group)
    weights = _E4M3.take(numbers) if form.floating else numbers.astype(np.float32)
    if form.offsets == "zeros":
        weights -= planes["mins"]
    weights *= steps
    if form.offsets == "mins":
        weights -= planes["dmin"].astype(np.float32) * planes.get("mins", 1)
    return weights.reshape(tensor.shape)


def _run(bits: int) -> int:
    return 4 if bits == 4 else 1
