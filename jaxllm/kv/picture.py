"""A readable picture of a cache."""

import numpy as np

from jaxllm.kv.cache import KVCache

_MARKS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_WIDTH = 64


def picture(cache: KVCache) -> str:
    """Draws the pool (`.` free, `*` shared, else the owner), then each row as runs of positions."""
    cells, pos, users = np.asarray(cache.cells), np.asarray(cache.pos), np.asarray(cache.users)
    marks = np.full(len(users), ".")
    rows = []
    for seq in np.flatnonzero(cells[:, 0] >= 0):
        row, places = cells[seq][cells[seq] >= 0], pos[seq][cells[seq] >= 0]
        marks[row] = _MARKS[seq % len(_MARKS)]
        breaks = np.flatnonzero((np.diff(row) != 1) | (np.diff(places) != 1)) + 1
        rows.append(f"seq {seq}: {len(row)} tokens, true prefix {cache.prefix[seq]}")
        rows += [
            f"  pos {_span(run_pos)} in cells {_span(run_cells)}"
            for run_pos, run_cells in zip(
                np.split(places, breaks), np.split(row, breaks), strict=True
            )
        ]
    marks[users > 1] = "*"
    pool = [
        f"{first:6} {''.join(marks[first : first + _WIDTH])}"
        for first in range(0, len(marks), _WIDTH)
        if users[first : first + _WIDTH].any()
    ]
    return "\n".join([f"{np.count_nonzero(users)} of {len(users)} cells in use", *pool, *rows])


def _span(run: np.ndarray) -> str:
    return f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0])
