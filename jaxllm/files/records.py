"""Rows of named fields, from JSON Lines or from a table as a spreadsheet saves it."""

import csv
import difflib
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.files.disk import MAX_TEXT_BYTES, read_json_lines, read_text

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50


def field_name(name: str) -> str:
    """Names are the same in any letter case, and with spaces or hyphens for underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def column_of(name: str, columns: Sequence[str]) -> str | None:
    """The column that holds a field: for `meta.topic`, one of that name, or else `meta`."""
    found = [x for x in columns if x == name or name.startswith((f"{x}.", f"{x}["))]
    column = max(filter(None, found), key=len, default=None)
    if column and found.count(column) > 1:
        raise InputError(f"the field {column!r} is given twice")
    return column


def missing_field(name: str, found: Collection[str]) -> str:
    close = difflib.get_close_matches(name, found, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(found):.200}"
    return f"there is no field {name!r}; {hint}"


def read_records(path: str | os.PathLike[str], names: Collection[str]) -> dict[int, dict[str, Any]]:
    """Every row, by the line that it starts on. A table's header is known by the fields `names`."""
    if Path(path).is_file():  # A pipe can be read only once, and is taken for JSON Lines.
        text = read_text(path)
        if re.match(r"\s*\[\s*\{", text):
            raise InputError(f"{path} is one JSON list; write one object a line, with no brackets")
        if re.match(r"\s*[^\s{]", text) and Path(path).suffix.lower() != ".jsonl":
            return _read_table(path, text, names)
    return read_json_lines(path, lower=False)


def _read_table(
    path: str | os.PathLike[str], text: str, names: Collection[str]
) -> dict[int, dict[str, Any]]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _find_header(lines, names)
    with located(f"{path}, line {top + 1}"):
        least = max(_place(header, name) for name in names) + 1
    columns = {name.strip(): place for place, name in enumerate(header) if name.strip()}
    most = max(columns.values()) + 1
    records = {}
    for line, cells in _rows(path, lines, top + 1, delimiter):
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < least or "".join(cells[most:]).strip():
            advice = f"; put text that holds {delimiter!r} in quotes" if len(cells) > least else ""
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {most}{advice}"
            )
        cells += [""] * (most - len(cells))
        records[line] = {name: cells[place].strip() for name, place in columns.items()}
    if not records:
        raise InputError(f"{path} has a header and no rows")
    return records


def _find_header(lines: list[str], names: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line and delimiter that give the most of the names. Titles may stand above."""
    candidates = [
        (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for index, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1))
        for delimiter in DELIMITERS
        if line.strip()
    ]

    wanted = {*names, *(re.split(r"[.[]", name)[0] for name in names)} - {""}

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        index, _, cells = candidate
        return len({*map(field_name, cells)} & wanted), -index, len(cells)

    return max(candidates, key=merit, default=(0, ",", []))


def _rows(
    path: str | os.PathLike[str], lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a quote is out of place ({error})") from None


def _place(header: list[str], name: str) -> int:
    found = list(map(field_name, header))
    if (column := column_of(name, found)) is None:
        raise InputError(missing_field(name, found))
    return found.index(column)
