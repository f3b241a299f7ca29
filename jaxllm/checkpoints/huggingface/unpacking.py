"""Finds the tensors that make up each quantized matrix of a safetensors model, and joins them."""

import logging
import re
from collections.abc import Callable, Mapping

import numpy as np

from jaxllm.checkpoints.huggingface.quantization import ACTIVATIONS, KV_CACHE, Scheme
from jaxllm.checkpoints.weights import FLOATS, LazyTensor
from jaxllm.checkpoints.weights.packed import (
    Grid,
    Unpacked,
    Unusable,
    eight_bit_floats,
    integers,
    lazy_matrix,
    nibbles,
    pairs,
)

# Scales that a scheme rounds other numbers with.
_OTHER_SCALES = {
    KV_CACHE: re.compile(r"\.(k|v|kv)_(scale|zero_point|bias)$"),
    ACTIVATIONS: re.compile(r"[._](input|output|activation|q|prob)(_global)?_(scale|zero_point)$"),
}
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # of eight outputs, in their word


class _Parts:
    """The tensors whose names begin with one stem. Those that are taken leave the file's list."""

    def __init__(self, tensors: dict[str, LazyTensor], stem: str) -> None:
        self._tensors, self.stem = tensors, stem

    def __contains__(self, ending: str) -> bool:
        return self.stem + ending in self._tensors

    def kind(self, ending: str) -> str | None:
        return self._tensors[self.stem + ending].kind if ending in self else None

    def take(self, ending: str, *kinds: str, shape: tuple[int, ...] | None = None) -> LazyTensor:
        if (tensor := self._tensors.pop(name := self.stem + ending, None)) is None:
            raise Unusable(f"without {name}")
        if tensor.kind not in kinds or shape not in (None, tensor.shape):
            raise Unusable(f"with {name} as {tensor.kind} of shape {tensor.shape}")
        return tensor

    def matrix(self, ending: str, kind: str, axes: tuple[int, ...] = (2, 3)) -> LazyTensor:
        if len(shape := (tensor := self.take(ending, kind)).shape) not in axes or 0 in shape:
            raise Unusable(f"with the shape {shape}")
        return tensor


def unpacked(found: Mapping[str, LazyTensor], scheme: Scheme) -> dict[str, LazyTensor]:
    """A quantized matrix gets the name that it would have as floats, and is [outputs, inputs]."""
    tensors, also = dict(found), set(scheme.also)
    for name, tensor in found.items():
        if name not in tensors or not (match := _recognized(name, tensor.kind, found, scheme)):
            continue
        unpack, stem, whole = match
        try:
            tensors[whole] = unpack(_Parts(tensors, stem), scheme)
        except Unusable as fault:  # which matters only if the model needs this tensor
            tensors[whole] = LazyTensor(f"{tensor.kind}, {fault}", tensor.shape, tensor.read)
    if scheme.method or tensors.keys() != found.keys():
        for what, pattern in _OTHER_SCALES.items():
            also |= {what for name in filter(pattern.search, found) if tensors.pop(name, None)}
    if also:
        logging.getLogger("jaxllm").warning(
            f"the model's scheme also quantizes its {' and '.join(sorted(also))}; jaxllm takes "
            "only the weights from it, so results differ a little from engines that apply it all"
        )
    return tensors


def is_empty_bias(name: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """AutoGPTQ gives every quantized matrix a bias, of zeros where the model has none."""
    matrix = tensors.get(f"{name.removesuffix('bias')}weight") if name.endswith(".bias") else None
    if not matrix or matrix.kind in FLOATS or tensors[name].kind not in FLOATS:
        return False
    return not np.asarray(tensors[name].read()).any()


def _recognized(
    name: str, kind: str, found: Mapping[str, LazyTensor], scheme: Scheme
) -> tuple[Callable[[_Parts, Scheme], LazyTensor], str, str] | None:
    """For a tensor of codes: its unpacker, its parts' stem, and the whole matrix's name."""
    if name.endswith(".qweight") and scheme.method in ("awq", "gptq"):
        stem = name.removesuffix("qweight")
        return _awq if scheme.method == "awq" else _gptq, stem, f"{stem}weight"
    if name.endswith(".weight_packed"):
        stem = name.removesuffix("_packed")
        return _packed_integers if kind == "I32" else _fp4, stem, stem
    if name.endswith("_blocks") and kind == "U8":
        return _mxfp4_blocks, name.removesuffix("_blocks"), name.removesuffix("_blocks")
    unpack = {"F8_E4M3": _fp8, "I8": _plain_integers, "U8": _fp4}.get(kind)
    scaled = f"{name}_scale" in found or f"{name}_scale_inv" in found
    return (unpack, name, name) if unpack and scaled else None


def _fp8(parts: _Parts, scheme: Scheme) -> LazyTensor:
    """Despite its name, `_scale_inv` multiplies too."""
    codes = parts.matrix("", "F8_E4M3")
    scale = parts.take(
        "_scale_inv" if "_scale_inv" in parts else "_scale", *FLOATS, "F8_E8M0", "U8"
    )
    grid = Grid.of(codes.shape, scale.shape, scheme.blocks)

    def load() -> Unpacked:
        d = np.asarray(scale.read())
        d = d if scale.kind in FLOATS else np.ldexp(np.float32(1), d.astype(np.int32) - 127)
        return Unpacked(eight_bit_floats(codes, parts.stem), {"d": grid.spread(d, np.float32)})

    return lazy_matrix(f"fp8_g{grid.block}", codes.shape, load)


def _fp4(parts: _Parts, scheme: Scheme) -> LazyTensor:
    """NVFP4 or MXFP4. The levels are twice E2M1's values, so NVFP4's factor is halved."""
    codes = parts.matrix("_packed" if "_packed" in parts else "", "U8")
    *outputs, inputs = shape = *codes.shape[:-1], 2 * codes.shape[-1]
    if inputs % 32:
        raise Unusable(f"with rows of {inputs}")
    if parts.kind("_scale") == "U8":
        return _mxfp4(codes, parts.take("_scale", "U8", shape=(*outputs, inputs // 32)))
    scales = parts.take("_scale", "F8_E4M3", shape=(*outputs, inputs // 16))
    divides = "_global_scale" in parts
    factor = parts.take("_global_scale" if divides else "_scale_2", "float32")
    grid = Grid.of(shape, factor.shape, ())

    def load() -> Unpacked:
        d = grid.spread(np.asarray(factor.read()) * (2 if divides else 0.5), np.float32)
        return Unpacked(_bytes(codes), {"d": d, "scales": eight_bit_floats(scales, parts.stem)})

    return lazy_matrix(f"{'nvfp4div' if divides else 'nvfp4'}_g{grid.block}", shape, load)


def _mxfp4_blocks(parts: _Parts, scheme: Scheme) -> LazyTensor:
    if (codes := parts.matrix("_blocks", "U8", (3, 4))).shape[-1] != 16:
        raise Unusable(f"with the shape {codes.shape}")
    return _mxfp4(codes, parts.take("_scales", "U8", shape=codes.shape[:-1]))


def _mxfp4(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
    shape = *scales.shape[:-1], 32 * scales.shape[-1]
    return lazy_matrix("mxfp4", shape, lambda: Unpacked(_bytes(codes), {"d": _bytes(scales)}))


def _plain_integers(parts: _Parts, scheme: Scheme) -> LazyTensor:
    codes, scale = parts.matrix("", "I8"), parts.take("_scale", *FLOATS)
    points = parts.take("_zero_point", "I8", shape=scale.shape) if "_zero_point" in parts else None
    zeros = (lambda: _bytes(points) ^ 128) if points else None
    grid, groups = Grid.of(codes.shape, scale.shape, scheme.blocks), _groups(parts, codes.shape)
    return integers(parts.stem, 8, grid, lambda: _bytes(codes) ^ 128, scale.read, zeros, groups)


def _packed_integers(parts: _Parts, scheme: Scheme) -> LazyTensor:
    """Words hold neighbouring inputs' codes, but neighbouring outputs' zero points."""
    codes, scale = parts.matrix("_packed", "I32", (2,)), parts.take("_scale", *FLOATS)
    shape = tuple(map(int, np.asarray(parts.take("_shape", "I64", "I32", shape=(2,)).read())))
    fitting = [n for n in (4, 8) if (codes.shape[0], 32 * codes.shape[1] // n) == shape]
    if not fitting:
        raise Unusable(f"with the shape {codes.shape} for weights of {shape}")
    [bits], grid, zeros = fitting, Grid.of(shape, scale.shape, scheme.blocks), None
    if parts.kind("_zero_point") == "I8":
        points = parts.take("_zero_point", "I8", shape=scale.shape)
        zeros = lambda: _bytes(points) + 2 ** (bits - 1)  # noqa: E731
    elif "_zero_point" in parts:
        points = parts.take("_zero_point", "I32", shape=(-(-shape[0] * bits // 32), grid.columns))
        zeros = lambda: _fields(np.asarray(points.read()).T, bits).T[: shape[0]]  # noqa: E731
    groups = _groups(parts, shape)
    return integers(parts.stem, bits, grid, lambda: _bytes(codes), scale.read, zeros, groups)


def _groups(parts: _Parts, shape: tuple[int, ...]) -> Callable | None:
    return parts.take("_g_idx", "I32", shape=shape[-1:]).read if "_g_idx" in parts else None


def _gptq(parts: _Parts, scheme: Scheme) -> LazyTensor:
    """Every tensor is transposed."""
    codes, bits = parts.matrix("qweight", "I32", (2,)), scheme.bits
    shape = codes.shape[1], codes.shape[0] * 32 // bits
    scales, points, grid = _transposed_factors(parts, scheme, shape)
    groups = parts.take("g_idx", "I32", shape=shape[1:]).read if "g_idx" in parts else None

    def zeros() -> np.ndarray:
        words, ones = np.asarray(points.read()).view(np.uint32), 0xFFFFFFFF // (2**bits - 1)
        # Symmetric weights have the middle code for zero. Files name their format wrongly, since
        # the usual kernels for such weights never read the zero points.
        if scheme.symmetric and np.isin(words, [middle := ones << bits - 1, middle - ones]).all():
            return _fields(np.full_like(words, middle), bits).T
        return _fields(words + ones * scheme.zeros_less_one, bits).T

    def rows() -> np.ndarray:
        return np.ascontiguousarray(np.asarray(codes.read()).T).view(np.uint8)

    return integers(parts.stem, bits, grid, rows, scales, zeros, groups, scheme.ordered)


def _awq(parts: _Parts, scheme: Scheme) -> LazyTensor:
    """Every tensor is transposed, and a word holds eight outputs."""
    codes = parts.matrix("qweight", "I32", (2,))
    scales, points, grid = _transposed_factors(parts, scheme, (8 * codes.shape[1], codes.shape[0]))

    def by_output(tensor: LazyTensor) -> np.ndarray:
        words = np.ascontiguousarray(np.asarray(tensor.read()).T).view(np.uint32)
        cut = [(words >> 4 * place).astype(np.uint8) & 15 for place in _AWQ_PLACES]
        return np.stack(cut, 1).reshape(-1, words.shape[1])

    rows, zeros = lambda: pairs(by_output(codes)), lambda: by_output(points)
    return integers(parts.stem, 4, grid, rows, scales, zeros, None)


def _transposed_factors(
    parts: _Parts, scheme: Scheme, shape: tuple[int, int]
) -> tuple[Callable[[], np.ndarray], LazyTensor, Grid]:
    scales = parts.take("scales", *FLOATS)
    grid = Grid.of(shape, scales.shape[::-1], scheme.blocks)
    if scales.shape[1:] != shape[:1] or shape[0] * scheme.bits % 32:
        raise Unusable(f"with scales of shape {scales.shape}")
    points = parts.take("qzeros", "I32", shape=(grid.columns, shape[0] * scheme.bits // 32))
    return lambda: np.asarray(scales.read()).T, points, grid


def _bytes(tensor: LazyTensor) -> np.ndarray:
    return np.asarray(tensor.read()).view(np.uint8)


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    data = np.ascontiguousarray(words).view(np.uint8)
    return nibbles(data) if bits == 4 else data
