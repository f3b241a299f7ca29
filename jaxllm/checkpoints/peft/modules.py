"""Which of the decoder's matrices a module of transformers' model holds.

Every model format is read into the same order of rows, so one adapter fits them all.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.huggingface import unwrapped
from jaxllm.models.adapters import OUTSIDE, Factors, Place, tensor_name
from jaxllm.models.families import FAMILIES
from jaxllm.models.families.conversions import UNCHANGED, Conversion, Rows
from jaxllm.models.families.family import TensorNames
from jaxllm.models.layers.kind import SequenceState

_EXPERT = re.compile(r"(?<=\.)\d{1,9}(?=\.)")


class Module(NamedTuple):
    """A linear layer, an embedding, or a stack of experts' matrices."""

    name: str
    layer: int
    inputs: int
    outputs: dict[str, int]  # of each of the decoder's matrices in it
    rows: Int[np.ndarray, " outputs"] | None = None  # theirs in turn, unless they lie in that order
    experts: int | None = None  # how many the decoder's matrices are a stack of
    expert: int | None = None  # if it is just one of those
    # If the decoder holds its values otherwise than row for row: how each matrix is made of them.
    reshaped: dict[str, Conversion] | None = None

    def parts(self, rows: np.ndarray) -> dict[Place, np.ndarray]:
        """Shares out an array whose last axis but one goes with the module's outputs."""
        rows = rows if self.rows is None else rows[..., self.rows, :]
        parts, start = {}, 0
        for role, size in self.outputs.items():
            parts[self.layer, role] = rows[..., start : start + size, :]
            start += size
        return parts

    def split(self, factors: Factors, scale: float) -> dict[Place, Factors]:
        """Its part of an `Adapter`."""
        ups = self.parts(factors.up * np.float32(scale))
        return {place: Factors(factors.down, up) for place, up in ups.items()}


class Modules:
    """Those of one model, by the names that PEFT gives them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config, self._specs = checkpoint.config, checkpoint.config.tensors()
        self._names = names = names_of(checkpoint)
        # An adapter may have been trained on the same weights saved as another family's.
        plain = [x.names.linears for x in FAMILIES.values() if not x.names.convert]
        tables = (*plain, names.linears, names.others, names.experts)
        self._entries = {entry: roles.split() for table in tables for entry, roles in table.items()}

    def stacks_in(self, name: str) -> list[str]:
        """The parameters of a module that holds all experts, in transformers' order."""
        _, kind = self._split(name)
        owners = {x: (x, x.rpartition(".")[0]) for x in self._names.experts if "{}" not in x}
        found = sorted((x for x in owners if kind in owners[x]), key=lambda x: "down" in x)
        return [name + (entry.removeprefix(kind) or ".weight") for entry in found]

    def find(self, name: str) -> Module | None:
        """None if the model has no such matrix."""
        layer, kind = self._split(name.removesuffix(".weight"))
        entry, expert = _EXPERT.sub("{}", kind), _EXPERT.search(kind)
        if not (shapes := self._shapes(layer, entry)):
            return None
        convert = self._names.convert
        own = {role: convert[entry, role] for role in shapes if (entry, role) in convert}
        conversions = [*own.values()] or [convert.get(entry, UNCHANGED)]
        moves = [x.move for x in conversions if isinstance(x, Rows)]
        *stack, _, inputs = [*shapes.values()][-1]
        if len(moves) < len(conversions):
            outputs = {role: math.prod(shape) // inputs for role, shape in shapes.items()}
            reshaped = own or dict.fromkeys(shapes, conversions[0])
            return Module(name, layer, inputs, outputs, reshaped=reshaped)

        count, number = stack[0] if stack else None, int(expert[0]) if expert else None
        if bool(stack) != (entry in self._names.experts) or (number or 0) >= (count or 1):
            return None
        outputs, rows = {role: shape[-2] for role, shape in shapes.items()}, None
        if conversions != [UNCHANGED]:
            numbers = np.arange(sum(outputs.values())).reshape(*(1 for _ in stack), -1, 1)
            moved = (move(numbers, self._config.layers[layer]).ravel() for move in moves)
            rows = np.concatenate([*moved])
        return Module(name, layer, inputs, outputs, rows, count, number)

    def _shapes(self, layer: int, entry: str) -> dict[str, tuple[int, ...]]:
        """Of the matrices that an entry of the family's tables stands for in this layer."""
        named = {role: tensor_name((layer, role)) for role in self._entries.get(entry, ())}
        if "head" in named and self._config.tied:
            named["head"] = "embedding.weight"
        specs = {role: self._specs.get(name) for role, name in named.items()}
        shapes = {role: x.shape for role, x in specs.items() if x and x.part == "panels"}
        # A name may mean a plain MLP in one model, and a shared expert beside stacks in another.
        return {role: shape for role, shape in shapes.items() if len(shape) == 2} or shapes

    def _split(self, name: str) -> tuple[int, str]:
        """The layer, and the name within it."""
        layers, name = re.escape(unwrapped(self._names.layers)), unwrapped(name)
        match = re.fullmatch(rf"(?:{layers}|layers|h)\.(\d{{1,9}})\.(.+)", name)
        return (int(match[1]), match[2]) if match else (OUTSIDE, name)


def names_of(checkpoint: Checkpoint) -> TensorNames:
    return FAMILIES[checkpoint.settings.get("model_type", "llama")].names


def layers_of(checkpoint: Checkpoint) -> str:
    """What stands before a layer's number in transformers' model."""
    nested = "text_config" in checkpoint.settings
    return "model.language_model.layers" if nested else names_of(checkpoint).layers


def list_modules(checkpoint: Checkpoint, *, mlp: bool) -> list[Module]:
    """The linear layers of every layer's mixer and, if asked and there are no experts, the rest."""
    config, names, modules = checkpoint.config, names_of(checkpoint), Modules(checkpoint)
    layers = layers_of(checkpoint)
    mlp = mlp and all(len(shape) < 3 for shape in config.tensor_shapes().values())
    mixers = {layer: mixer.tensors(config.hidden_size) for layer, mixer in config.mixers.items()}
    outputs = [kind for kind, roles in names.linears.items() if roles == "output"]
    recurrent = config.owners(SequenceState)

    def wanted(layer: int, kind: str) -> bool:
        if kind == "mixer.out_proj":  # PEFT refuses an adapter on Nemotron-H's
            return False
        if kind in outputs:  # a hybrid lists attention's first, and then its recurrent layers'
            return kind == outputs[-1 if layer in recurrent else 0]
        return mlp or f"{names.linears[kind].split()[0]}.weight" in mixers.get(layer, ())

    found = (
        modules.find(f"{layers}.{layer}.{kind}")
        for layer in range(len(config.layers))
        for kind in names.linears
        if wanted(layer, kind)
    )
    return [module for module in found if module]
