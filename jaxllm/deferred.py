"""Text that is costly to compute, and so is computed only if somebody reads it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["Deferred", "text_field"]


class Deferred:
    """`str` gives the text. From then on, all that went into it can be freed."""

    def __init__(self, compute: Callable[[], str]) -> None:
        self._value: Callable[[], str] | str = compute

    def __str__(self) -> str:
        if not isinstance(value := self._value, str):
            self._value = value = value()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Text:
    """A dataclass's field that may be given a `Deferred`, and is always read as a string."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> str:
        if instance is None:
            raise AttributeError(self._name)  # which tells `dataclass` that there is no default
        return str(vars(instance)[self._name])

    def __set__(self, instance: object, value: str | Deferred) -> None:
        vars(instance)[self._name] = value


if TYPE_CHECKING:  # which would take any other call for a default value
    from dataclasses import field as text_field
else:
    text_field = _Text
