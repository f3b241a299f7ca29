"""Items grouped by a column of the data."""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.report.results import Results
from jaxllm.evaluation.rows import as_text
from jaxllm.files.records import field_name

MAX_GROUPS = 64
_FEW_VALUES, _MOST_COLUMNS = 12, 8
_EMPTY, _OTHERS = "(empty)", "(others)"

Groups = dict[str, list[str]]  # the ids of the items under each label


def groupings(results: Results, by: Sequence[str]) -> dict[str, Groups]:
    """For the columns that are named, or else for those whose few values repeat."""
    columns: dict[str, dict[str, Any]] = {}
    for result in results:
        for id, row in {sample.id: sample.columns for sample in result.samples}.items():
            for name, value in row.items():
                columns.setdefault(name, {}).setdefault(id, value)
    cells = {
        name: {id: as_text(name, values.get(id)) or _EMPTY for id in results.ids}
        for name, values in columns.items()
    }
    names = {field_name(name): name for name in cells}
    if unknown := [name for name in by if field_name(name) not in names]:
        raise InputError(f"the data has no column {unknown[0]!r}; it has {', '.join(cells):.300}")
    most = min(_FEW_VALUES, len(results.ids) / 2)
    few = [name for name in cells if 1 < len({*cells[name].values()}) <= most][:_MOST_COLUMNS]
    return {name: _grouped(cells[name]) for name in [names[field_name(x)] for x in by] or few}


def _grouped(cells: dict[str, str]) -> Groups:
    """Numbers are in order, and many of them fall into quartiles. Rare texts share one group."""
    counts = Counter(cell for cell in cells.values() if cell != _EMPTY)
    numbers = _numbers(counts)
    if numbers and len(numbers) > _FEW_VALUES:
        cuts = statistics.quantiles(numbers[cell] for cell in counts.elements())
        quartiles: dict[int, list[str]] = {}
        for cell in sorted(numbers, key=numbers.__getitem__):
            quartiles.setdefault(bisect.bisect_left(cuts, numbers[cell]), []).append(cell)
        spans = [(" to ".join(dict.fromkeys([x[0], x[-1]])), x) for x in quartiles.values()]
        labels = {cell: span for span, members in spans for cell in members}
    else:
        common = [cell for cell, _ in counts.most_common(MAX_GROUPS)]
        labels = {x: x for x in sorted(common, key=numbers.__getitem__ if numbers else str.lower)}
    groups: Groups = {label: [] for label in (*labels.values(), _OTHERS, _EMPTY)}
    for id, cell in cells.items():
        groups[labels.get(cell, _EMPTY if cell == _EMPTY else _OTHERS)].append(id)
    return {label: ids for label, ids in groups.items() if ids}


def _numbers(cells: Counter[str]) -> dict[str, float]:
    """Empty unless every cell is one."""
    try:
        numbers = {cell: float(cell) for cell in cells}
    except ValueError:
        return {}
    return numbers if all(map(math.isfinite, numbers.values())) else {}
