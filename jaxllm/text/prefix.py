"""How far two texts, or two runs of numbers, agree."""

from collections.abc import Sequence

import numpy as np

Items = str | Sequence[float] | np.ndarray


def common_prefix(a: Items, b: Items) -> int:
    size = min(len(a), len(b))
    left, right = (np.asarray(list(x[:size]) if isinstance(x, str) else x[:size]) for x in (a, b))
    differences = np.flatnonzero(left != right)
    return int(differences[0]) if len(differences) else size
