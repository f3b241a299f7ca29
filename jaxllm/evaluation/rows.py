"""Rows of data from a file or from memory, and the values in their cells."""

import ast
import contextlib
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxllm.errors import InputError
from jaxllm.files.records import column_of, field_name, missing_field, read_records
from jaxllm.text.tokenizer import require_unicode

Data = str | os.PathLike[str] | Iterable[Any]

# A quoted or bare value, and the space that NumPy puts in place of a comma after it.
_VALUE = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]++)(\s++(?=['"\w.+-]))?""")
_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class Row(dict[str, Any]):
    """A row's cells under the data's own names. Any spelling that a template takes finds one."""

    def __missing__(self, name: str) -> Any:
        try:
            return self.field(field_name(name))
        except InputError:
            raise KeyError(name) from None

    def field(self, name: str) -> Any:
        """The value at a path such as `meta.topic` or `turns[0].text`."""
        columns = list(map(field_name, self))
        if (column := column_of(name, columns)) is None:
            raise InputError(missing_field(name, columns))
        value = list(self.values())[columns.index(column)]
        if not (rest := name[len(column) :]):
            return value
        inner = structure(value)
        if isinstance(inner, list):
            parts = {f"{column}[{index}]": x for index, x in enumerate(inner)}
        elif isinstance(inner, dict):
            parts = {f"{column}.{key}": x for key, x in inner.items()}
        else:
            raise InputError(f"there is no field {rest!r} in {column}, which is {value!r:.40}")
        return Row(parts).field(name)

    def flat(self) -> dict[str, Any]:
        """With a column such as `meta.topic` for each nested value."""
        columns: dict[str, Any] = {}
        for name, value in self.items():
            inner = structure(value) if str(value).startswith("{") else None
            if inner and isinstance(inner, dict):
                columns |= Row({f"{name}.{key}": x for key, x in inner.items()}).flat()
            else:
                columns[name] = value
        return columns


def read_rows(data: Data, names: Collection[str], limit: int | None = None) -> dict[str, Row]:
    """The first `limit` rows, by where they stand. A table's header is known by `names`."""
    if isinstance(data, str | os.PathLike):
        rows = ((f"{data}, line {line}", x) for line, x in read_records(data, names).items())
    else:
        rows = ((f"row {index}", x) for index, x in enumerate(_in_memory(data)))
    found = {}
    for where, row in itertools.islice(rows, limit):
        if not isinstance(row, Mapping):
            raise InputError(f"{where} must be a dict of fields, not {row!r:.40}")
        found[where] = Row(plain(row))
    if not found:
        raise InputError("the data has no rows")
    return found


def as_text(name: str, value: Any) -> str:
    """As a table's cell would hold it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        value = "" if value is None else json.dumps(value, ensure_ascii=False)
    return require_unicode(value.strip(), name)


def structure(value: Any) -> Any:
    """The list or dict that a cell's text spells, in JSON or as pandas writes it. Else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in json.loads, _python_literal:
            with contextlib.suppress(*_NOT_A_LITERAL):
                return read(value.strip())
    return value


def plain(value: Any) -> Any:
    """As JSON holds it. What JSON has no type for, such as a date, becomes text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _in_memory(data: Any) -> Iterator[Any]:
    if hasattr(data, "notna"):  # pandas
        named = {*data.index.names} - {None, *data.columns}
        frame = data.reset_index(list(named)) if named else data
        return iter(frame.astype(object).where(frame.notna(), None).to_dict("records"))
    if isinstance(data, Mapping):  # columns, as a slice of a Hugging Face dataset gives them
        if not all(isinstance(x, list) for x in data.values()):
            raise InputError(f"give the rows of one split, out of {', '.join(map(str, data)):.100}")
        if len({*map(len, data.values())}) > 1:
            raise InputError("the data's columns differ in length")
        return (dict(zip(data, x, strict=True)) for x in zip(*data.values(), strict=True))
    if not isinstance(data, Iterable):
        raise InputError(f"the data must be a file, dicts or a DataFrame, not {data!r:.40}")
    return iter(data)


class _Unwrapped(ast.NodeTransformer):
    """Takes the values out of NumPy's `array([1, 2], dtype=object)` and `np.int64(1)`."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_numpy = re.fullmatch(r"array|np\.\w+", ast.unparse(node.func))
        return self.visit(node.args[0]) if is_numpy and node.args else node


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        tree = ast.parse(_VALUE.sub(lambda x: x[1] + "," * bool(x[2]), text), mode="eval")
    # Through JSON, which refuses the `...` of an array that was printed in part.
    return json.loads(json.dumps(ast.literal_eval(_Unwrapped().visit(tree))))
