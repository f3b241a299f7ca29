"""Sweeps: a run for each combination of some settings' values."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxllm.api import LLM
from jaxllm.errors import InputError
from jaxllm.evaluation import sweep_file
from jaxllm.evaluation.items import digest
from jaxllm.evaluation.rows import plain
from jaxllm.evaluation.run import Run, data_frame

if TYPE_CHECKING:
    import pandas as pd

MAX_RUNS = 512  # each holds a file open, for its lock

log = logging.getLogger("jaxllm")


class Sweep(list[Run]):
    """The runs of a sweep. Each one's `varied` says which it is."""

    def to_pandas(self) -> "pd.DataFrame":
        """Every run's samples, with a column for each swept setting."""
        return data_frame(self)


class Point(NamedTuple):
    """One combination."""

    values: dict[str, Any]
    labels: dict[str, Any]  # as JSON holds them

    @property
    def name(self) -> str:
        return ",".join(f"{key}={_in_name(label)}" for key, label in self.labels.items())


def open_runs(paths: Iterable[str | os.PathLike[str]]) -> Sweep:
    """The runs in these folders, each of which is a run or a sweep."""
    runs = Sweep()
    for path in map(Path, paths):
        for folder in [path / name for name in sweep_file.read(path)] or [path]:
            if folder == path or folder.exists():
                runs.append(Run(folder))
            else:
                log.warning(f"the sweep has not made {folder} yet")
    return runs


def points(axes: Mapping[str, Any]) -> list[Point]:
    """An axis is a list of values, or a dict that gives each a label."""
    labelled = [_labelled(key, values) for key, values in axes.items()]
    found = [
        Point({key: x for key, _, x in each}, {key: label for key, label, _ in each})
        for each in itertools.islice(itertools.product(*labelled), MAX_RUNS + 1)
    ]
    if len(found) > MAX_RUNS:
        raise InputError(f"a sweep takes {MAX_RUNS} combinations at most")
    return found


def _labelled(key: str, values: Any) -> list[tuple[str, Any, Any]]:
    if isinstance(values, Mapping):
        labels, values = list(map(str, values)), list(values.values())
    elif isinstance(values, Iterable) and not isinstance(values, str):
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        labels = _model_labels(values) if key == "model" else list(map(_label, values))
    else:
        raise InputError(f"the sweep of {key} takes a list of values, not {values!r:.40}")
    # Some file systems do not tell letter cases apart.
    if not values or len({_in_name(label).lower() for label in labels}) < len(labels):
        raise InputError(
            f"the sweep of {key} needs values with different names, not {labels!r:.80}"
        )
    return [(key, label, x) for label, x in zip(labels, values, strict=True)]


def _label(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, list | dict):
        return text if len(text := json.dumps(value)) <= 40 else digest(value)[:8]
    return value


def _model_labels(models: list[Any]) -> list[str]:
    """The shortest ends of their names that tell them apart."""
    names = [Path(x.engine.inputs.name if isinstance(x, LLM) else str(x)).parts for x in models]
    for count in range(1, max(map(len, names), default=0) + 1):
        if len({name[-count:] for name in names}) == len(names):
            break
    return ["/".join(name[-count:]) for name in names]


def _in_name(label: Any) -> str:
    """The same for 1 and 1.0. Text that a file's name cannot hold ends in a hash."""
    text = str(label).removesuffix(".0") if isinstance(label, float) else str(label)
    safe = re.sub(r"[^\w.+-]+", "_", text, flags=re.ASCII)[:40]
    return text if safe == text else f"{safe[:24]}-{digest(text)[:6]}"
