"""An evaluation's TOML file."""

from pathlib import Path
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.evaluation.task import PLACES, checked_settings
from jaxllm.files.disk import read_toml
from jaxllm.options import number


def read_config(path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's settings, and those of `PLACES`. Paths start from the file's own folder."""
    settings = read_toml(path)
    places = {name: settings.pop(name) for name in PLACES if name in settings}
    with located(path):
        found = {name: _place(name, x, Path(path).parent) for name, x in places.items()}
        return checked_settings(settings), found


def _place(name: str, value: Any, base: Path) -> Any:
    if name == "limit":
        return number(name, value, 1, 2**40)
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{name} cannot be {value!r:.40}")
    path = base / Path(value).expanduser() if value.startswith("~/") else base / value
    return value if name == "model" and not path.exists() else str(path)  # a hub name stays
