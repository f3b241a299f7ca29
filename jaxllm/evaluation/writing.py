"""Writing a run's folder, so that a kill at any moment leaves the old run or the new one.

Hold the folder's `lock` around each of these.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.analysis import summarize
from jaxllm.evaluation.folder import MANIFEST, NEXT, RESULTS, SUMMARY
from jaxllm.evaluation.grading import Record
from jaxllm.evaluation.task import Task
from jaxllm.files.disk import replacing, writing

_DRAFT = f"{NEXT}.partial"


def holds_run(path: Path) -> bool:
    """False if a run can be made there."""
    if (path / MANIFEST).exists() or (path / NEXT / MANIFEST).exists():
        return True
    if path.exists() and (not path.is_dir() or any(path.glob("[!.]*"))):
        raise InputError(f"{path} is in use and is no evaluation run; name another folder")
    return False


def commit(
    path: Path, files: Mapping[str, bytes], records: Iterable[Record] | None = None
) -> dict[str, Any]:
    """Replaces these files at one stroke. With records, also the results and their summary.

    It returns that summary.
    """
    draft, summary = path / _DRAFT, {}
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir()
        if records is not None:
            task = Task.parse(json.loads(files[MANIFEST])["task"])
            summary = summarize(task, _written(draft / RESULTS, records))
            files = {**files, SUMMARY: pretty(summary)}
        for name, content in files.items():
            with replacing(draft / name) as partial:
                partial.write_bytes(content)
        settle(path)
        draft.rename(path / NEXT)  # From here on, readers see the new files.
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    settle(path)
    return summary


def settle(path: Path) -> None:
    """Ends a commit, which may be that of a process that was killed."""
    if (path / NEXT).is_dir():
        for file in list((path / NEXT).iterdir()):
            file.replace(path / file.name)
        (path / NEXT).rmdir()


def pretty(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _written(path: Path, records: Iterable[Record]) -> Iterator[Record]:
    with writing(path), path.open("wb") as file:
        for record in records:
            file.write(json.dumps(record).encode() + b"\n")
            yield record
        file.flush()
        os.fsync(file.fileno())
