"""The file of --prompts."""

from typing import Any

Tags = dict[str, dict[str, Any]]

_CARRIED: tuple[str, ...] = "id", "metadata"


def read_prompts(path: str) -> tuple[dict[str, Any], Tags]:
    """By a label for each line: its request, and the fields that pass through to its output."""
    from jaxllm.files.disk import read_json_lines

    lines = {f"{path}, line {number}": x for number, x in read_json_lines(path).items()}
    tags: Tags = {
        label: found
        for label, line in lines.items()
        if (found := {name: line.pop(name) for name in _CARRIED if name in line})
    }
    return lines, tags
