"""Where a weight lies in a panel of 32 outputs, so that copies are linear and reads conflict-free.

Planes have the usual shape, [matrices, panels, n, 32], and all but `low` the usual order. From
4 bits up, `low` is made of pieces, which are 16 neighbouring bytes of one output:

| weights   | order of the pieces in a panel                                                  |
|-----------|---------------------------------------------------------------------------------|
| quantized | [piece][output]                                                                 |
| plain     | [slice][output][8], with piece i at i ^ (output % 8); the last slice is padded  |
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.interface import Panels, Zeros, panel_shape
from jaxllm.kernels.matrix import Matrix, as_rows, planes_of
from jaxllm.kernels.quantized import FORMATS, Tensor

PANEL = 32
PIECE_BYTES = 16
_PIECE = np.dtype(("V", PIECE_BYTES))


def panels(tensor: Tensor, zeros: Zeros) -> tuple[str, Panels]:
    kind, planes = planes_of(tensor)
    packed = {}
    for name, plane in planes.items():
        across = 1 if kind in FORMATS else 8  # pieces of an output that lie together
        run = across * PIECE_BYTES // plane.itemsize if _in_pieces(kind, name) else 1
        padding = (0, 0), (0, -plane.shape[1] % PANEL), (0, -plane.shape[2] % run)
        plane = np.pad(plane, padding) if np.any(padding) else np.ascontiguousarray(plane)
        packed[name] = zeros(panel_shape(plane, PANEL), plane.dtype)
        matrices, count, n, _ = packed[name].shape
        source = plane.reshape(matrices * count, PANEL, n // run, run)
        target = packed[name].reshape(matrices * count, n // run, PANEL, run)
        if _in_pieces(kind, name):
            source, target = source.view(_PIECE), target.view(_PIECE)
        for row in range(8):
            for piece in range(source.shape[3]):
                place = piece ^ row if across > 1 else piece
                target[:, :, row::8, place] = source[:, row::8, :, piece].swapaxes(1, 2)
    return kind, packed


def look_up(
    matrix: Matrix, outputs: Int[Array, " tokens"], inputs: int
) -> Float[Array, "tokens inputs"]:
    panel, lane = jnp.divmod(outputs[:, None], PANEL)

    def rows(name: str, plane: Array) -> Array:
        index = jnp.arange(plane.shape[2])
        each = PIECE_BYTES // plane.dtype.itemsize if _in_pieces(matrix.kind, name) else 1
        across = 1 if matrix.kind in FORMATS else 8
        piece = index // each
        place = (piece // across * PANEL + lane) * across + (piece ^ lane) % across
        return plane[0, panel, *jnp.divmod(place * each + index % each, PANEL)].T

    planes = {name: rows(name, plane) for name, plane in matrix.planes.items()}
    return as_rows(matrix.kind, planes)[:, :inputs]


def plain(matrix: Matrix) -> Matrix:
    """With every plane in the usual order."""
    if not _in_pieces(matrix.kind, "low"):
        return matrix
    low, across = matrix.planes["low"], 1 if matrix.kind in FORMATS else 8
    pieces = low.reshape(-1, PANEL, across, PIECE_BYTES // low.dtype.itemsize)
    usual = _exchanged(pieces).transpose(0, 2, 3, 1).reshape(low.shape)
    return matrix.replace(planes=matrix.planes | {"low": usual})


def in_pieces(matrix: Matrix) -> Matrix:
    """Undoes `plain`, for a matrix that is not quantized."""
    low = matrix.planes["low"]
    pieces = low.reshape(-1, 8, PIECE_BYTES // low.dtype.itemsize, PANEL).transpose(0, 3, 1, 2)
    return matrix.replace(planes={"low": _exchanged(pieces).reshape(low.shape)})


def _exchanged(pieces: Shaped[Array, "slices 32 across each"]) -> Array:
    """Moves piece i of each output to i ^ (output % across), which also moves it back."""
    lane, piece = np.indices(pieces.shape[1:3])
    return pieces[:, lane, piece ^ lane % pieces.shape[2]]


def _in_pieces(kind: str, plane: str) -> bool:
    return plane == "low" and (kind not in FORMATS or FORMATS[kind].low_bits >= 4)
