"""Which tile a product takes. The choice follows the sizes and the card, and changes no bit."""

from typing import NamedTuple

from jaxllm.kernels.cuda.driver import Card
from jaxllm.kernels.cuda.launch import ceil_div, template
from jaxllm.kernels.cuda.layout import PANEL
from jaxllm.kernels.quantized import FORMATS, levels

TYPES = {"f32": "float", "f16": "F16", "bf16": "BF16", "q8_0": "Code"}
_INPUT_BLOCK = 48  # bytes of 32 rounded inputs


class Tile(NamedTuple):
    """One of the structs in `header`, which checks these sizes as it compiles."""

    header: str
    name: str
    rows: int
    panels: int
    depth: int  # inputs in a step
    warps: int
    input_bytes: int  # of a step
    weight_bytes: int
    resident: int  # the most blocks whose registers fit in a core
    own_bytes: int = 0


def choose(card: Card, fast: bool, kind: str, tokens: int, outputs: int) -> Tile:
    """`tokens` is about how many rows each matrix will get."""

    def widest(rows: int, most: int) -> int:
        """As many panels as still leave nearly every core a tile."""
        tiles = ceil_div(tokens, rows) * ceil_div(outputs, PANEL)
        return next(
            n for n in (8, 4, 2, 1) if n == 1 or (n <= most and tiles >= 0.9 * n * card.cores)
        )

    roomy = card.shared_bytes() > 128 << 10
    if kind in FORMATS and FORMATS[kind].floating:
        panels = widest(64, 4 if roomy else 2)
        if fast:
            rows = next(n for n in (8, 16, 64) if tokens <= n or n == 64)
            return fp8_tensor(kind, rows, panels if rows == 64 else 1)
        rows = next(n for n in (1, 4, 16, 64) if tokens <= n or n == 64)
        return fp8_chain(kind, rows, panels if rows == 64 else 1)
    if kind in FORMATS:
        if tokens <= 4:
            rows = 1 if tokens == 1 else 4
            wide = FORMATS[kind].bits == 8
            return few_rows(kind, rows, 16 if rows > 1 or wide or not roomy else 32)
        if tokens <= 16:
            return integer(kind, 16, widest(16, 2), 8)
        panels = widest(64, 4 if roomy else 2)
        return integer(kind, 64, panels, 8 * panels)
    if fast and kind != "f32":
        rows = next(n for n in (8, 16, 64, 128) if tokens <= n or n == 128)
        # Only Hopper multiplies from shared memory, and so has the registers for 8 panels.
        panels = widest(rows, 1 if rows < 64 else 8 if card.architecture == 90 else 4)
        return tensor(
            kind, rows, panels, 4 if rows < 64 else 2 if rows + PANEL * panels <= 128 else 1
        )
    if tokens <= 4:
        rows = 1 if tokens == 1 else 4
        return chain(kind, rows, 1, 4, rows)
    if tokens <= 16:
        return chain(kind, 16, 1, 2, 4)
    return chain(kind, 64, widest(64, 4), 1, 8)


def chain(kind: str, rows: int, panels: int, slices: int, warps: int) -> Tile:
    name = template("ChainTile", TYPES[kind], rows, panels, slices, warps)
    depth = slices * (32 if kind == "f32" else 64)
    sizes = 4 * rows * depth, 128 * PANEL * panels * slices
    resident = 4 if rows == 1 else 2 if panels < 4 else 1
    return Tile("dense.cuh", name, rows, panels, depth, warps, *sizes, resident)


def tensor(kind: str, rows: int, panels: int, slices: int) -> Tile:
    name = template("TensorTile", TYPES[kind], rows, panels, slices)
    sizes = 128 * rows * slices, 128 * PANEL * panels * slices
    resident = 3 if rows < 64 else 2 if rows * panels <= 256 else 1
    return Tile("dense.cuh", name, rows, panels, 64 * slices, max(rows // 16, 4), *sizes, resident)


def few_rows(kind: str, rows: int, blocks: int, warps: int = 8) -> Tile:
    name = template("FewRowsTile", _format(kind), rows, blocks, warps)
    factors = 32 // FORMATS[kind].group * (2 if FORMATS[kind].offsets == "none" else 4)
    sizes = _INPUT_BLOCK * rows * blocks, _panel_bytes(kind, blocks)
    terms = 4 * factors * PANEL * rows * blocks
    resident = 2 if rows == 1 else 1
    return Tile("quantized.cuh", name, rows, 1, 32 * blocks, warps, *sizes, resident, terms)


def integer(kind: str, rows: int, panels: int, own: int) -> Tile:
    name = template("IntegerTile", _format(kind), rows, panels, 8, own)
    sizes = _INPUT_BLOCK * rows * 8, panels * _panel_bytes(kind, 8)
    warps, resident = panels * rows // own, 4 if rows < 64 and panels == 1 else 2 if own < 16 else 1
    return Tile("quantized.cuh", name, rows, panels, 256, warps, *sizes, resident)


def fp8_chain(kind: str, rows: int, panels: int) -> Tile:
    blocks, warps = {1: (16, 1), 4: (16, 4), 16: (8, 4), 64: (4, 8)}[rows]
    name = template("Fp8ChainTile", _format(kind), rows, panels, blocks, warps)
    sizes = 128 * rows * blocks, panels * _panel_bytes(kind, blocks)
    resident = 4 if rows == 1 else 2 if panels < 4 else 1
    return Tile("fp8.cuh", name, rows, panels, 32 * blocks, warps, *sizes, resident)


def fp8_tensor(kind: str, rows: int, panels: int) -> Tile:
    blocks, own, width = (8, 8, 16) if rows < 64 else (4, 8 * panels, 32)
    name = template("Fp8TensorTile", _format(kind), rows, panels, blocks, own, width)
    sizes = 68 * rows * blocks, panels * _panel_bytes(kind, blocks)
    warps, resident = (
        PANEL * panels // width * rows // own,
        4 if rows < 64 else 2 if own < 16 else 1,
    )
    return Tile("fp8.cuh", name, rows, panels, 32 * blocks, warps, *sizes, resident)


def _format(kind: str) -> str:
    form = FORMATS[kind]
    choices = f"Scales::{form.scales}", f"Offsets::{form.offsets}", f"Factor::{form.factor}"
    table = map(hex, levels(form.table).view("uint32")) if form.table else ()
    return template("Format", form.bits, form.zero, form.block, form.group, *choices, *table)


def _panel_bytes(kind: str, blocks: int) -> int:
    return PANEL * sum(n * x.itemsize for n, x in FORMATS[kind].planes(32 * blocks).values())
