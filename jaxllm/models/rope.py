"""Rotary embeddings, and tables of their angles that come out the same on every machine.

Library sines and powers differ in their last bit between instruction sets, so these tables use
only decimal arithmetic and single IEEE operations.
"""

import math
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

import numpy as np
from jaxtyping import Float


@dataclass(frozen=True)
class Rope:
    """Rotates the pairs (j, j + dims/2) in a head's first `dims` values.

    Every kind of scaling comes down to a divisor for each frequency and one magnitude.
    """

    dims: int
    theta: float
    divisors: tuple[float, ...] | None = None  # dims/2 values, rounded to float32
    magnitude: float = 1.0

    def canonical(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("dims", "theta", "divisors", "magnitude")}


def frequencies(rope: Rope) -> Float[np.ndarray, " half"]:
    """Radians a position, rounded to float32 at the points where models were trained so."""
    exponents = np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)
    exact = Context(prec=24)
    powers = [float(exact.power(Decimal(rope.theta), Decimal(float(x)))) for x in exponents]
    return 1 / np.array(powers, np.float32) / np.array(rope.divisors or 1, np.float32)


def table(rope: Rope | None, positions: int) -> Float[np.ndarray, "positions dims"]:
    """For each position, the cosines and then the sines."""
    if rope is None:
        return np.zeros((positions, 0), np.float32)
    rates, waves = frequencies(rope), np.empty((positions, rope.dims), np.float32)
    for start in range(0, positions, 256):  # a long context at once would need far more memory
        angles = np.arange(start, min(start + 256, positions), dtype=np.float32)[:, None] * rates
        turns = angles.astype(np.float64) / math.tau
        waves[start : start + 256] = np.hstack([_sine(turns + 0.25), _sine(turns)]) * rope.magnitude
    return waves


def _sine(turns: np.ndarray) -> np.ndarray:
    halves = np.rint(2 * turns)
    x = (turns - halves / 2) * math.tau  # within a quarter turn of zero
    square, series = x * x, np.zeros_like(x)
    for power in range(15, 0, -2):
        series *= -square
        series += 1 / math.factorial(power)
    return np.where(halves.astype(np.int64) & 1, -x, x) * series
