"""Varied JSON Schemas whose every instance is short."""

import random
from typing import Any

_KEYS = ["name", "age", "tags", "owner", "colour", "home", "vaccinated", "notes"]


def random_schema(seed: int) -> dict[str, Any]:
    return _object(random.Random(seed), depth=1)


def _object(rng: random.Random, depth: int) -> dict[str, Any]:
    keys = rng.sample(_KEYS, rng.randint(1, 3))
    return {
        "type": "object",
        "properties": {key: _value(rng, depth) for key in keys},
        "required": keys[: rng.randint(1, len(keys))],
        "additionalProperties": False,
    }


def _value(rng: random.Random, depth: int) -> dict[str, Any]:
    low = rng.randint(-50, 50)
    choices: list[dict[str, Any]] = [
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 16)},
        {"type": "string", "pattern": "^[A-Z][a-z]{2,6}-[0-9]{2}$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 500)},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": ["boolean", "null"]},
        {"enum": rng.sample(["cat", "dog", "猫", 3, None, True], 3)},
    ]
    if depth:
        choices.append({"type": "array", "items": _value(rng, 0), "maxItems": rng.randint(1, 3)})
        choices.append({"anyOf": [_value(rng, 0), _value(rng, 0)]})
        choices.append(_object(rng, 0))
    return rng.choice(choices)
