"""chex's assertions, imported on first use: a command whose programs are kept traces nothing."""

from typing import Any


def __getattr__(name: str) -> Any:
    if not name.startswith("assert_"):
        raise AttributeError(name)
    import chex

    return getattr(chex, name)
