"""Rows of named fields, from JSON Lines or from a table as a spreadsheet saves it."""

import csv
import difflib
import io
import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError
from jaxllm.files.disk import MAX_TEXT_BYTES, read_json_lines, read_text

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50


def field_name(name: str) -> str:
    """Names are the same in any letter case, and with spaces or hyphens for underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_records(path: str | os.PathLike[str], names: Collection[str]) -> dict[int, dict[str, Any]]:
    """The fields `names` of every row, by the line that it starts on. Others are left out."""
    if Path(path).is_file():  # A pipe can be read only once, and is taken for JSON Lines.
        text = read_text(path)
        if re.match(r"\s*\[\s*\{", text):
            raise InputError(f"{path} is one JSON list; write one object a line, with no brackets")
        if re.match(r"\s*[^\s{]", text) and Path(path).suffix.lower() != ".jsonl":
            return _read_table(path, text, names)
    records = {}
    for line, record in read_json_lines(path).items():
        places = _places(list(record), names, f"{path}, line {line}")
        values = list(record.values())
        records[line] = {name: values[place] for name, place in places.items()}
    return records


def _read_table(
    path: str | os.PathLike[str], text: str, names: Collection[str]
) -> dict[int, dict[str, Any]]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = io.StringIO(text).readlines()
    top, delimiter, header = _find_header(lines, names)
    places = _places(header, names, f"{path}, line {top + 1}")
    least = max(places.values()) + 1
    most = max(place for place, name in enumerate(header) if name.strip()) + 1
    records = {}
    for line, cells in _rows(path, lines, top + 1, delimiter):
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < least or "".join(cells[most:]).strip():
            advice = f"; put text that holds {delimiter!r} in quotes" if len(cells) > least else ""
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells, but the header has {most}{advice}"
            )
        records[line] = {name: cells[place] for name, place in places.items()}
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

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        index, _, cells = candidate
        return len({*map(field_name, cells)} & {*names}), -index, len(cells)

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


def _places(header: list[str], names: Collection[str], where: str) -> dict[str, int]:
    found = list(map(field_name, header))
    for name in names:
        if found.count(name) > 1:
            raise InputError(f"{where}: the field {name!r} is given twice")
        if name not in found:
            close = difflib.get_close_matches(name, {*found} - {*names}, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(found):.200}"
            raise InputError(f"{where}: there is no field {name!r}; {hint}")
    return {name: found.index(name) for name in names}
