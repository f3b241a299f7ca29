"""Users' files: reading text as people save it, and writing so that nothing is ever half there."""

import codecs
import contextlib
import glob
import json
import os
import shutil
import threading
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from jaxllm.errors import InputError

MAX_TEXT_BYTES = 1 << 30


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file in UTF-8, or in UTF-16 with a byte order mark, with its line ends as LF."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_lines(path: str | os.PathLike[str], lower: bool = True) -> dict[int, dict[str, Any]]:
    """The objects of a JSON Lines file by line number, by default with their keys in lower case."""
    records = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_repeats)
            if not isinstance(record, dict):
                raise ValueError("each line must be a JSON object")
            records[number] = _without_repeats(
                (key.strip().lower() if lower else key, x) for key, x in record.items()
            )
        except json.JSONDecodeError as error:
            cause = f"not JSON ({error.msg} at column {error.colno}); write one object a line"
            raise InputError(f"{path}, line {number}: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not records:
        raise InputError(f"{path} is empty")
    return records


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    try:
        return _without_repeats((key.lower(), x) for key, x in tomllib.loads(text).items())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} is given twice")
        record[key] = value
    return record


def cache_folder() -> Path:
    """Where jaxllm keeps what it can make again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxllm"  # noqa: PTH111


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an `OSError`, as a full disk's own does not."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


@contextlib.contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """Gives a path to write to, whose content takes the place of `path` once it is whole.

    Of several writers the last wins, and a reader always sees one writer's whole file. With
    `sync` that holds after a power cut too.
    """
    path = Path(os.path.realpath(path))
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.*.partial"):
        pid = stale.name.split(".")[-3]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):  # its writer was killed
            stale.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        with writing(path):
            partial.touch()
            if path.exists():  # before any content, which may be private
                shutil.copymode(path, partial)
            yield partial
            if sync:
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
