"""An evaluation's settings, from a TOML file and from keywords."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.errors import InputError, located
from jaxllm.evaluation.task import KEYS, PLACES, checked_settings
from jaxllm.files.disk import read_toml
from jaxllm.options import OPTIONS, merge, number


def read_config(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's settings, and those of `PLACES`. Paths start from the file's own folder."""
    settings = read_toml(path)
    places = {name: settings.pop(name) for name in PLACES if name in settings}
    with located(os.fspath(path)):
        if "scorer" in settings:
            raise InputError("a config never runs code, so give the scorer with --scorer")
        found = {name: _place(name, x, Path(path).parent) for name, x in places.items()}
        return checked_settings(settings), found


def overlaid(settings: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """With the keywords in force. The options of `generate` among them go under `sampling`."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for option, key in ("seed", "seeds"), ("n", "samples"):
        if option in given:
            if key in given:
                raise InputError(f"give {option} or {key}, not both")
            given[key] = given.pop(option)
    own = checked_settings({"sampling": given.pop("sampling", None)}).get("sampling", {})
    options = merge({name: given.pop(name) for name in list(given) if name not in KEYS})
    checked_settings({name: x for name, x in options.items() if name not in OPTIONS})
    return {**settings, **given, "sampling": merge(settings.get("sampling", {}), own, options)}


def _place(name: str, value: Any, base: Path) -> Any:
    if name == "sweep" and isinstance(value, dict):
        axes = {key.lower(): values for key, values in value.items()}
        if isinstance(models := axes.get("model"), list):
            axes["model"] = [_place("model", each, base) for each in models]
        return axes
    if name == "limit":
        return number(name, value, 1, 2**40)
    if name == "sweep" or not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{name} cannot be {value!r:.40}")
    path = base / Path(value).expanduser() if value.startswith("~/") else base / value
    return value if name == "model" and not path.exists() else str(path)  # a hub name stays
