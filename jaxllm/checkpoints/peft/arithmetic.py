"""What is computed from an adapter as it loads, with the same bits on every machine."""

import numpy as np
from jaxtyping import Float, Int

from jaxllm.models.adapters import Factors

_CHUNK_ROWS = 256
_BITS = 20  # two such numbers, and a sum of up to 2**13 of their products, fit in a float64


def product(factors: Factors) -> Float[np.ndarray, "outputs inputs"]:
    """`up @ down` in float64. Its sums are exact, so the order that BLAS takes does not matter."""

    def rounded(x: np.ndarray, axis: int) -> np.ndarray:
        _, exponent = np.frexp(np.abs(x).max(axis, keepdims=True))
        return np.ldexp(np.rint(np.ldexp(x.astype(np.float64), _BITS - exponent)), exponent - _BITS)

    return rounded(factors.up, 1) @ rounded(factors.down, 0)


def dora_scales(
    weight: Float[np.ndarray, "outputs inputs"],
    factors: Factors,
    magnitudes: Float[np.ndarray, " outputs"],
) -> Float[np.ndarray, " outputs"]:
    """What brings each row of the adapted matrix to its learned length."""
    squares = []
    for start in range(0, len(weight), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        adapted = product(factors._replace(up=factors.up[rows])) + weight[rows]
        squares.append(np.square(adapted).sum(1))
    return _ratios(magnitudes, np.concatenate(squares)).astype(np.float32)


def with_lengths(
    matrix: Float[np.ndarray, "*shape"],
    rows: Int[np.ndarray, "*shape"],
    magnitudes: Float[np.ndarray, " outputs"],
) -> Float[np.ndarray, "*shape"]:
    """DoRA for values in any arrangement, of which `rows` says where each one came from."""
    squares = np.bincount(rows.ravel(), np.square(matrix).ravel(), len(magnitudes))
    return matrix * _ratios(magnitudes, squares)[rows]


def _ratios(magnitudes: np.ndarray, squares: np.ndarray) -> np.ndarray:
    return magnitudes / np.sqrt(np.where(squares, squares, 1))
