"""What the operator chooses, and the limits that every request meets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_BODY_BYTES = 4 << 20
MAX_NESTING = 100
MAX_COMPLETIONS = 128  # of one request: its prompts times `n`
MAX_PROMPT_VALUES = 1 << 22  # tokens in all its prompts, and the alternatives echoed with them
MAX_ROLLING_TOKENS = 1 << 16  # of a reply that no context ends, since nobody may be reading it


@dataclass(frozen=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8080
    alias: str | None = None
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    slot_folder: Path | None = None
    max_queue: int = 256
    drain_seconds: float = 30
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the library's options
