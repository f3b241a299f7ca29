"""Checked access to the settings that come with a model."""

import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxllm.errors import ModelError

LARGEST_SIZE = 2**24
LARGEST_NUMBER = 1e30


def to_float32(value: float) -> float:
    """GGUF keeps 32 bits of each number, so every format is held to that."""
    return float(np.float32(value))


class Settings:
    """Values by name. A null counts as absent, and a value of the wrong kind is an error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = values  # with its nulls, which switch off a family's defaults
        self.values = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def size(self, name: str, default: int | None = None, *, most: int = LARGEST_SIZE) -> int:
        value = self._get(name, default)
        if not isinstance(value, int | float) or not 0 < value <= most or value != int(value):
            self._refuse(name, value, f"a whole number from 1 to {most}")
        return int(value)

    def count(self, name: str, *, most: int = LARGEST_SIZE) -> int:
        """A size that may be zero, as it is when absent."""
        return self.size(name, most=most) if self.values.get(name) else 0

    def number(self, name: str, default: float | None = None) -> float:
        return self._positive(name, self._get(name, default))

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if name in self else None

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        return tuple(self._positive(name, value) for value in self.items(name, length))

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            self._refuse(name, value, "true or false")
        return bool(value)

    def text(self, name: str, default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            self._refuse(name, value, "text")
        return value

    def items(self, name: str, length: int | None = None) -> list[Any]:
        value = self._get(name, [] if length is None else None)
        if not isinstance(value, list | tuple) or length not in (None, len(value)):
            self._refuse(name, value, "a list" if length is None else f"a list of {length}")
        return list(value)

    def section(self, name: str) -> "Settings":
        value = self._get(name, {})
        if not isinstance(value, Mapping):
            self._refuse(name, value, "a table of settings")
        return Settings(value)

    def layers(self) -> dict[int, "Settings"]:
        """What `per_layer_config` changes, by layer."""
        changes = self.section("per_layer_config")
        if not all(str(index).isdecimal() and len(str(index)) < 9 for index in changes.values):
            self._refuse("per_layer_config", changes.given, "a table by layer number")
        return {int(index): changes.section(index) for index in changes.values}

    def layer(self, index: int) -> "Settings":
        """The settings as they are for one layer."""
        own = self.layers().get(index)
        return Settings({**self.given, **own.given}) if own else self

    def _get(self, name: str, default: Any) -> Any:
        if name not in self and default is None:
            raise ModelError(f"the model's settings lack {name}")
        return self.values.get(name, default)

    def _positive(self, name: str, value: Any) -> float:
        if not isinstance(value, int | float) or not 1 / LARGEST_NUMBER < value < LARGEST_NUMBER:
            self._refuse(name, value, "a positive number")
        return to_float32(value)

    def _refuse(self, name: str, value: Any, expected: str) -> NoReturn:
        raise ModelError(f"the model's {name} is {reprlib.repr(value)}, but must be {expected}")
