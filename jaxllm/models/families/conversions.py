"""How a tensor that a file keeps in a form of its own becomes the decoder's."""

from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any, NamedTuple

import numpy as np

from jaxllm.errors import InputError


class Rows(NamedTuple):
    """Moves, picks or regroups whole rows, so it serves quantized weights too.

    `move(array, layer)` must leave the last axis alone, whatever its length. A bias comes with a
    last axis of one.
    """

    move: Callable[[np.ndarray, Any], np.ndarray]


class Values(NamedTuple):
    """Any `change(array, layer)`, for a tensor of floats. All but matrices come as float32."""

    change: Callable[[np.ndarray, Any], np.ndarray]
    widens: bool = False  # a quantized matrix is not refused, but read as its exact float32 values
    undo: Callable[[np.ndarray], np.ndarray] | None = None  # needed unless it only moves values


Conversion = Rows | Values


def _exp(logs: np.ndarray, layer: Any) -> np.ndarray:
    """In decimal arithmetic, as a library's `exp` differs in its last bit between machines."""
    exact = Context(prec=24, traps=[])
    powers = [float(exact.exp(Decimal(float(x)))) for x in logs.ravel()]
    return np.array(powers, np.float32).reshape(logs.shape)


def _log(rates: np.ndarray) -> np.ndarray:
    if (rates <= 0).any():
        raise InputError("a recurrent layer's rate is stored as its logarithm, so must be above 0")
    return np.log(rates, dtype=np.float64).astype(np.float32)


UNCHANGED = Rows(lambda array, layer: array)
TRANSPOSED = Values(lambda array, layer: array.mT, undo=lambda array: array.mT)
LESS_ONE = Values(lambda array, layer: array + 1, undo=lambda array: array - 1)
EXP = Values(_exp, undo=_log)


def _pairs_to_halves(rows: np.ndarray, layer: Any) -> np.ndarray:
    pairs = rows.reshape(-1, layer.mixer.head_dim // 2, 2, rows.shape[-1])
    return pairs.swapaxes(1, 2).reshape(rows.shape)


# Q or K rows made for a rope that rotates (2j, 2j + 1), where ours rotates (j, j + D/2).
ROPE_PAIRS = Rows(_pairs_to_halves)
