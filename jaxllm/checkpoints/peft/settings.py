"""An adapter's `adapter_config.json`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.checkpoints.reading import parsing, read_json
from jaxllm.errors import ModelError, argument

# Any other setting that is switched on changes the mathematics in a way that we do not follow.
_UNDERSTOOD = (
    *("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "init_lora_weights", "eva_config"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "ensure_weight_tying"),
    *("inference_mode", "auto_mapping", "runtime_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin alter the base


@dataclass(frozen=True)
class AdapterSettings:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "AdapterSettings":
        values = read_json(path)
        if (kind := values.get("peft_type")) != "LORA":
            raise ModelError(f"{path}: peft_type is {kind!r:.40}, and only LORA is supported")
        for name, value in values.items():
            if value and isinstance(value, bool | list | dict) and name not in _UNDERSTOOD:
                raise ModelError(f"{path}: the setting {name!r:.40} is not supported")
        if (start := values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise ModelError(
                f"{path}: init_lora_weights {start!r:.40} is not supported; "
                "have PEFT convert the adapter to a plain LoRA"
            )
        for name in ("use_rslora", "use_dora"):
            if not isinstance(values.get(name, False), bool):
                raise ModelError(f"{path}: {name} must be true or false")
        return cls(path, values)

    @property
    def dora(self) -> bool:
        return self.values.get("use_dora", False)

    @property
    def base(self) -> tuple[str, str | None]:
        """The name or path of the model that it was trained on, and its revision."""
        name, revision = self.values.get("base_model_name_or_path"), self.values.get("revision")
        if not name or not isinstance(name, str):
            raise ModelError(
                f"{self.path} names no base model; "
                f"load that model, and give the adapter as {argument('lora')}"
            )
        return name, revision

    def lists(self, setting: str, name: str) -> bool:
        """Whether a list such as `target_parameters` has this name, or the end of it."""
        with parsing(self.path, "as an adapter's settings"):
            return any(f".{name}".endswith(f".{x}") for x in self.values.get(setting) or ())

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        """Of a module or a parameter."""
        with parsing(self.path, "as an adapter's settings"):
            rank = self._for(name, "r", "rank_pattern")
            alpha = self._for(name, "lora_alpha", "alpha_pattern")
            if type(rank) is not int or rank < 1:
                raise ValueError(f"r must be a whole number above 0, not {rank!r:.40}")
            if type(alpha) not in (int, float) or not abs(alpha) < 1e9:
                raise ValueError(f"lora_alpha must be a number below 1e9, not {alpha!r:.40}")
            return rank, alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def _for(self, name: str, setting: str, patterns: str) -> Any:
        for pattern, value in (self.values.get(patterns) or {}).items():
            # Python's matcher backtracks, and could take for ever.
            if len(re.findall(r"[(*+?{]", pattern)) > 4 or re.search(r"\)[*+{]", pattern):
                raise ValueError(f"{pattern!r:.40} in {patterns} has too many groups or repeats")
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return self.values.get(setting, 8)
