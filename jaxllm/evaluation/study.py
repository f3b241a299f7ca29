"""`evaluate`: from a user's settings to finished runs. `jaxllm eval` is a client of it."""

import functools
import gc
import inspect
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxllm import loading
from jaxllm.api import LLM
from jaxllm.checkpoints import PathLike
from jaxllm.errors import InputError, argument
from jaxllm.evaluation import sweep_file
from jaxllm.evaluation.config import overlaid, read_config
from jaxllm.evaluation.grading import Scorer, scorer_name
from jaxllm.evaluation.items import example_fields, items_of, read_data
from jaxllm.evaluation.jobs import Job, carry_out
from jaxllm.evaluation.rows import Data, plain
from jaxllm.evaluation.run import Run
from jaxllm.evaluation.sweep import Point, Sweep, points
from jaxllm.evaluation.task import Task
from jaxllm.options import number

Source = LLM | PathLike


def evaluate(
    llm: Source | Sequence[Source] | Mapping[str, Source] | None,
    rows: Data | None = None,
    *,
    config: PathLike | None = None,
    scorer: Scorer | None = None,
    examples: Data | None = None,
    limit: int | None = None,
    out: PathLike | None = None,
    sweep: Mapping[str, Any] | None = None,
    split: tuple[int, int] = (1, 1),
    load: Mapping[str, Any] | None = None,
    loader: Callable[..., LLM] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Evaluates a model on a file, a list of dicts, a DataFrame or a Hugging Face dataset.

    >>> rows = [{"question": "1+1", "sum": 2}, {"question": "2+3", "sum": 5}]
    >>> run = jaxllm.evaluate(llm, rows, prompt="{question}=", answer="sum", max_tokens=2)
    >>> sorted(sample.prompt for sample in run.samples())
    ['1+1=', '2+3=']

    `settings` are the task's keys (docs/tasks.md) and the options of `generate`. They override
    the TOML file `config`. `scorer(text, row)` returns a bool, a number or a dict of them.

    It returns a `Run`, which the folder `out` keeps. The same call resumes that run, and one with
    more seeds, samples or rows extends it. With `sweep={"temperature": [0.3, 0.9]}`, or with a list
    or dict of models, it returns a `Sweep`. A model may be a name: it is then loaded in its turn,
    by `jaxllm.load(name, **load)` or by a `loader` of that form.
    """
    base, places = read_config(config) if config else ({}, {})
    given = {"model": llm, "data": rows, "examples": examples, "limit": limit, "out": out}
    places |= {name: value for name, value in given.items() if value is not None}
    axes = _axes(places, {*settings, *(load or {}), *["model"] * (llm is not None)}) | dict(
        sweep or {}
    )
    if "model" not in places | axes:
        raise InputError("there is no model; give one, or name it with -m or in the config")
    if "data" not in places:
        raise InputError(
            "there is no data; give the rows, or name a file with --data or in the config"
        )

    combinations = points(axes)
    load_keys = _load_keys([x.values.get("model", places.get("model")) for x in combinations], load)
    base = overlaid(base, settings) | {"scorer": scorer and scorer_name(scorer)}
    tasks = [
        Task.parse(overlaid(base, {k: x for k, x in each.values.items() if k not in load_keys}))
        for each in combinations
    ]
    temporary = None if "out" in places else _Temporary()
    root = temporary.path if temporary else Path(places["out"])
    writes = bool(temporary) or jax.process_index() == 0  # Other hosts only help the first.
    paths = [root / each.name for each in combinations]
    if axes:
        sweep_file.check_free(root)
    jobs = _jobs(tasks, paths, places, _checked_split(split), scorer, writes)

    loader = loader or functools.partial(loading.load, progress=progress)
    for source, group in _by_model(combinations, jobs, load_keys):
        arguments = {"model": places.get("model"), **(load or {}), **source}
        model = arguments.pop("model")
        llm = model if isinstance(model, LLM) else loader(model, **arguments)
        if axes and writes:
            sweep_file.add(root, {each.name: each.labels for each in combinations})
        arguments = llm.loaded_with if llm is model else arguments
        carry_out(llm, group, plain({"model": llm.engine.inputs.name, **arguments}), progress)
        if not isinstance(model, LLM):  # Two models may not fit in memory together.
            del llm
            gc.collect()
    runs = Sweep(Run(path, temporary) for path in paths if writes)
    return runs if axes else next(iter(runs), None)


class _Temporary:
    """A folder that is removed with the last run that refers to it."""

    def __init__(self) -> None:
        parent = tempfile.mkdtemp(prefix="jaxllm-")
        self.path = Path(parent, "run")
        weakref.finalize(self, shutil.rmtree, parent, ignore_errors=True)


def _axes(places: Mapping[str, Any], fixed: set[str]) -> dict[str, Any]:
    """A list of models, and the config's sweep but for the settings that the caller has fixed."""
    axes = {key: values for key, values in places.get("sweep", {}).items() if key not in fixed}
    several = isinstance(places.get("model"), list | tuple | Mapping)
    return ({"model": places["model"]} if several else {}) | axes


def _load_keys(models: list[Any], load: Mapping[str, Any] | None) -> set[str]:
    """The swept keys that say which model to load. The others belong to the task."""
    if any(isinstance(model, LLM) for model in models):
        if load:
            raise InputError("load is for a model that is given by name, and this one is loaded")
        return {"model"}
    named_adapters = isinstance((load or {}).get("lora"), Mapping)  # `lora` then picks one of them
    return {*inspect.signature(loading.load).parameters} - {*["lora"] * named_adapters}


def _jobs(
    tasks: list[Task],
    paths: list[Path],
    places: Mapping[str, Any],
    split: list[int],
    scorer: Scorer | None,
    writes: bool,
) -> list[Job]:
    limit = number("limit", places["limit"], 1, 2**40) if "limit" in places else None
    rows, with_shots = read_data(places["data"], tasks, limit), [x for x in tasks if x.shots]
    if with_shots and "examples" not in places:
        shots = with_shots[0].shots
        raise InputError(
            f"{shots} shots need worked examples; give them with {argument('examples')}"
        )
    unnamed = [Task.parse(vars(task) | {"id": None}) for task in with_shots]
    shown = read_data(places["examples"], unnamed) if with_shots else {}
    return [
        Job(
            path,
            x,
            items_of(x, rows),
            example_fields(x, shown) if x.shots else [],
            split,
            scorer,
            writes,
        )
        for x, path in zip(tasks, paths, strict=True)
    ]


def _by_model(
    combinations: list[Point], jobs: list[Job], load_keys: set[str]
) -> list[tuple[dict[str, Any], list[Job]]]:
    """The swept arguments of `load`, each set with the jobs that share it."""
    groups: dict[str, tuple[dict[str, Any], list[Job]]] = {}
    for each, job in zip(combinations, jobs, strict=True):
        source = {key: x for key, x in each.values.items() if key in load_keys}
        groups.setdefault(str([each.labels[key] for key in source]), (source, []))[1].append(job)
    return list(groups.values())


def _checked_split(split: Any) -> list[int]:
    match split:
        case [int(part), int(parts)] if 1 <= part <= parts:
            return [part, parts]
    raise InputError(f"split takes a part from 1 and the parts, as (2, 4), not {split!r:.40}")
