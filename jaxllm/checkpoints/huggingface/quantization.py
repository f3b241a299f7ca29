"""A model's `quantization_config`. What would change the weights' meaning is read or refused."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jaxllm.checkpoints.reading import read_json
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import BLOCKS
from jaxllm.models.families.settings import Settings

ACTIVATIONS, KV_CACHE = "activations", "KV cache"
MODELOPT_CONFIG = "hf_quant_config.json"  # where its earlier releases put the settings


class Scheme(NamedTuple):
    """What the tensors' own names, types and shapes do not tell."""

    method: str = ""
    bits: int = 4  # of AWQ's and GPTQ's codes
    blocks: tuple[tuple[int, int], ...] = ()  # the outputs and inputs that may share a scale
    zeros_less_one: bool = False
    symmetric: bool = False  # GPTQ stores zero points even so
    ordered: bool = False  # GPTQ's groups follow the size of the activations
    also: frozenset[str] = frozenset()  # what it quantizes beside the weights


def read_scheme(config: Mapping[str, Any], modelopt: Path | None = None) -> Scheme:
    """From config.json or `MODELOPT_CONFIG`, so that a model is refused before its download."""
    given = Settings({**config, **Settings(config).section("text_config").values})
    key = next((x for x in ("quantization_config", "compression_config") if x in given), None)
    if key is None:
        apart = modelopt and read_json(modelopt, optional=True)
        return read_scheme({"quantization_config": apart}) if apart else Scheme()
    settings = given.section(key)
    is_modelopt = "quant_algo" in settings or "quantization" in settings
    method = settings.text("quant_method", "modelopt" if is_modelopt else "").lower()
    if method not in _READERS:
        name = method or ("mlx" if "group_size" in settings else "bitsandbytes")
        raise ModelError(
            f"weights quantized with {name!r} are not supported; "
            f"use a GGUF file, or one of {', '.join(_READERS)}"
        )
    return _READERS[method](_Options(method, settings))._replace(method=method)


class _Options(NamedTuple):
    method: str
    settings: Settings

    def choice(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        value = self.settings.values.get(name, allowed[0])
        if (plain := value.lower() if isinstance(value, str) else value) not in allowed:
            self.refuse(name)
        return plain

    def absent(self, *names: str) -> None:
        for name in names:
            if self.settings.values.get(name):
                self.refuse(name)

    def within(self, name: str) -> "_Options":
        return _Options(self.method, self.settings.section(name))

    def groups(self, default: int) -> tuple[tuple[int, int], ...]:
        """Empty if a scale covers a whole row."""
        if self.settings.values.get("group_size", default) == -1:
            return ()
        return self._fitting("group_size", 1, self.settings.size("group_size", default))

    def block(self, name: str, default: list[int] | None = None) -> tuple[tuple[int, int], ...]:
        if not (sizes := self.settings.items(name, 2) if name in self.settings else default):
            return ()
        return self._fitting(name, *(Settings({name: size}).size(name) for size in sizes))

    def refuse(self, name: str) -> NoReturn:
        setting = f"{name} = {self.settings.values.get(name)!r:.60}"
        raise ModelError(f"weights quantized with {self.method!r} and {setting} are not supported")

    def _fitting(self, name: str, outputs: int, inputs: int) -> tuple[tuple[int, int], ...]:
        if inputs % BLOCKS[0]:
            self.refuse(name)
        return ((outputs, inputs),)


def _awq(options: _Options) -> Scheme:
    """The GEMM layout holds zero points even where `zero_point` is false."""
    for name in "version", "format":
        options.choice(name, "gemm")
    if options.settings.values.get("backend") == "llm-awq":  # the others only name kernels
        options.refuse("backend")
    return Scheme(bits=options.choice("bits", 4), blocks=options.groups(128))


def _gptq(options: _Options) -> Scheme:
    formats = {options.choice(name, "gptq", "gptq_v2") for name in ("format", "checkpoint_format")}
    options.choice("pack_dtype", "int32")
    options.absent("is_marlin_format", "rotation", "adapter")
    blocks, flag = options.groups(128), options.settings.flag
    # GPTQModel can give some modules settings of their own, and leaves others out with "-:".
    for pattern in options.settings.section("dynamic").values:
        own = options.within("dynamic").within(pattern)
        own.choice("bits", options.choice("bits", 4, 8))
        own.choice("desc_act", flag("desc_act"))
        blocks += own.groups(-1)
    return Scheme(
        bits=options.choice("bits", 4, 8),
        blocks=blocks,
        zeros_less_one="gptq_v2" not in formats,
        symmetric=flag("sym", True),
        ordered=flag("desc_act") and not flag("static_groups"),
    )


def _fp8(options: _Options) -> Scheme:
    options.choice("fmt", "e4m3")
    options.choice("expert_dtype", "fp8")
    options.choice("scale_fmt", "float", "ue8m0")
    options.choice("activation_scheme", "dynamic", "static")
    also = {ACTIVATIONS} | ({KV_CACHE} if "kv_cache_scheme" in options.settings else set())
    return Scheme(blocks=options.block("weight_block_size", [128, 128]), also=frozenset(also))


def _modelopt(options: _Options) -> Scheme:
    inner = options.within("quantization") if "quantization" in options.settings else options
    algorithms = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4"
    parts, also = [inner], set()
    if inner.choice("quant_algo", *algorithms, "mixed_precision") == "mixed_precision":
        layers = inner.within("quantized_layers")
        parts = [layers.within(name) for name in layers.settings.values]
    for part in parts:
        algorithm = part.choice("quant_algo", *algorithms)
        part.choice("group_size", 16, *([] if "nvfp4" in algorithm else [128]))
        if algorithm not in ("fp8_pb_wo", "w4a16_nvfp4"):
            also.add(ACTIVATIONS)
    if any(inner.settings.values.get(x) for x in ("kv_cache_scheme", "kv_cache_quant_algo")):
        also.add(KV_CACHE)
    return Scheme(blocks=((128, 128),), also=frozenset(also))


def _compressed_tensors(options: _Options) -> Scheme:
    options.absent("transform_config")
    options.within("sparsity_config").choice("format", "dense")
    formats = [
        f"{x}-quantized" for x in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
    ]
    blocks: tuple[tuple[int, int], ...] = ()
    also = {KV_CACHE} if "kv_cache_scheme" in options.settings else set()
    for name in options.settings.section("config_groups").values:
        group = options.within("config_groups").within(name)
        if "input_activations" in group.settings or "output_activations" in group.settings:
            also.add(ACTIVATIONS)
        if "weights" not in group.settings:
            continue
        (group if "format" in group.settings else options).choice("format", *formats)
        weights = group.within("weights")
        floats, bits = (
            weights.choice("type", "int", "float") == "float",
            weights.choice("num_bits", 8, 4),
        )
        weights.choice("strategy", "tensor", "channel", "group", "block", "tensor_group")
        if floats:
            weights.choice("symmetric", True)
        if floats and bits == 4:
            weights.choice("group_size", 16, 32)
        else:
            blocks += weights.groups(-1) + weights.block("block_structure")
    return Scheme(blocks=blocks, also=frozenset(also))


_READERS: dict[str, Callable[[_Options], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda options: Scheme(),
}
