"""The names of a GGUF model's files."""

import re

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")


def split_names(name: str) -> list[str]:
    """Every file of the set that `name` belongs to, in order; just `name` if it is in none."""
    match = _SPLIT.fullmatch(name)
    if not match:
        return [name]
    stem, count = match["stem"], int(match["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]
