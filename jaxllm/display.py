"""What people see at a prompt: short reprs, and progress bars."""

import reprlib
import sys
from typing import Any


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 200
        self.maxlist = self.maxtuple = self.maxdict = 8

    def repr_instance(self, x: Any, level: int) -> str:
        """An array shows its type alone, so that no device is waited for."""
        if hasattr(x, "dtype") and hasattr(x, "shape") and x.shape:
            return f"{x.dtype}{list(x.shape)}"
        return super().repr_instance(x, level)


def brief(thing: object, **fields: Any) -> str:
    """A repr that shows only these fields, less those that are None, each cut short."""
    shown = (f"{name}={_Brief().repr(x)}" for name, x in fields.items() if x is not None)
    return f"{type(thing).__name__}({', '.join(shown)})"


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook. In a log file, a bar would be clutter."""
    return bool(sys.stderr) and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
