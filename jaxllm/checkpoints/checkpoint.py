"""What every model format opens to."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jaxllm.checkpoints.weights import FLOATS, LazyTensor
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import Tensor
from jaxllm.models.adapters import Adapter
from jaxllm.models.config import ModelConfig
from jaxllm.text.tokenizer import Tokenizer


def _no_mtp() -> NoReturn:
    raise ModelError("the checkpoint has no multi-token prediction head that jaxllm can draft with")


def dropped(*_: str) -> NoReturn:
    """Stands for a `read` that would keep values in memory which nobody needs."""
    raise AssertionError("only the shape of this tensor was kept")


class FileState(NamedTuple):
    """What changes whenever a file does, or a link on the way to it."""

    real_path: Path
    size: int
    times: tuple[int, int]


def state_of(files: Iterable[Path]) -> dict[Path, FileState]:
    """A missing file is left out."""
    states = {}
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            state = file.stat()
            times = state.st_mtime_ns, state.st_ctime_ns
            states[file] = FileState(file.resolve(), state.st_size, times)
    return states


@dataclass(frozen=True, eq=False, repr=False)
class FileTensors:
    """A checkpoint's `read` that knows its source. One that is put in its place knows none."""

    tensors: Mapping[str, LazyTensor]
    files: dict[Path, FileState]  # their `state_of` when they were opened

    def __call__(self, name: str) -> Tensor:
        return self.tensors[name].read()


class Original(NamedTuple):
    """How a model was given in transformers' terms, so that it can be written that way again."""

    config: Mapping[str, Any]
    tensors: Mapping[str, LazyTensor]  # that the model is made of; only their kinds and shapes
    unused: Mapping[str, LazyTensor]  # such as a vision tower's


@dataclass(frozen=True)
class Checkpoint:
    """A model whose headers are read and checked, and whose weights are still on disk."""

    config: ModelConfig
    tokenizer: Tokenizer
    # Reads one of `config.tensor_shapes()`: float32, float16, bfloat16 or quantized.
    read: Callable[[str], Tensor]
    nbytes: int  # of all tensors, as `read` returns them
    recommended: Mapping[str, Any] = field(default_factory=dict)  # sampler settings, by name
    # What `config` was made from, spelled as in a Hugging Face config.json.
    settings: Mapping[str, Any] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)  # of each tensor: "bfloat16", "q8_0" ...
    # Opens its multi-token prediction head, for `models.mtp.build`.
    mtp: Callable[[], "Checkpoint"] = _no_mtp
    adapter: Adapter | None = None  # which `load` puts beside the weights
    replaced: frozenset[str] = frozenset()  # the tensors that an adapter brought whole
    original: Original | None = None
    name: str | None = ""  # that opens the weights without the adapter; None if that changed some

    def without_values(self) -> "Checkpoint":
        return replace(self, read=dropped, mtp=_no_mtp, adapter=None)


@dataclass(frozen=True)
class StoredModel:
    """What a format's reader finds."""

    settings: Mapping[str, Any]
    config: ModelConfig
    tensors: Mapping[str, LazyTensor]
    files: tuple[Path, ...]  # all that the tensors' values depend on
    tokenizer: Callable[[], Tokenizer]  # not read if the user brings another
    recommended: Mapping[str, Any] = field(default_factory=dict)
    mtp: Callable[[], "StoredModel"] = _no_mtp
    original: Original | None = None

    def __post_init__(self) -> None:
        for name, spec in self.config.tensors().items():
            if (tensor := self.tensors.get(name)) is None:
                raise ModelError(f"the model lacks the tensor {name}")
            if tensor.shape != spec.shape:
                raise ModelError(
                    f"tensor {name} has shape {tensor.shape}, "
                    f"but the model's settings call for {spec.shape}"
                )
            if spec.part == "whole" and tensor.kind not in FLOATS:
                raise ModelError(f"tensor {name} is quantized, which only a matrix can be")

    def checkpoint(self, tokenizer: Tokenizer | None = None) -> Checkpoint:
        files = state_of(self.files)  # close to the headers' reading: a tokenizer takes a while
        tokenizer = tokenizer or self.tokenizer()
        require_room(tokenizer, self.config)
        return Checkpoint(
            config=self.config,
            tokenizer=tokenizer,
            read=FileTensors(self.tensors, files),
            nbytes=sum(tensor.nbytes for tensor in self.tensors.values()),
            recommended=self.recommended,
            settings=self.settings,
            kinds={name: tensor.kind for name, tensor in self.tensors.items()},
            mtp=lambda: self.mtp().checkpoint(tokenizer),
            original=self.original,
        )


def require_room(tokenizer: Tokenizer, config: ModelConfig) -> None:
    # Added tokens may lie beyond the embedding, as Gemma 3's image token does.
    pieces = tokenizer.backend.get_vocab_size(with_added_tokens=False)
    if pieces > config.vocab_size:
        raise ModelError(
            f"the tokenizer has {pieces} tokens, but the model only {config.vocab_size}"
        )


class Inventory:
    """A file's tensors by their own names, noting which of them the model has a use for."""

    def __init__(self, tensors: Mapping[str, LazyTensor], source: Path | str) -> None:
        self._tensors, self._source = tensors, source
        self._unused = set(tensors)
        self.taken: set[str] = set()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def take(self, name: str) -> LazyTensor:
        if name not in self._tensors:
            raise ModelError(f"{self._source} lacks the tensor {name}")
        self._unused.discard(name)
        self.taken.add(name)
        return self._tensors[name]

    def discard(self, unwanted: Callable[[str], bool]) -> None:
        self._unused -= {name for name in self._unused if unwanted(name)}

    def refuse_leftovers(self, harmless: Callable[[str], bool]) -> None:
        """A weight that nothing reads means that the model computes something else."""
        for name in sorted(self._unused):
            if not harmless(name):
                raise ModelError(
                    f"{self._source} has a tensor, {name!r}, that its settings do not account for"
                )


BANNED = "suppress_tokens"  # the ids that a model should never draw
_LIMITS = {
    "temperature": (0, 100),
    "top_k": (0, 2**24),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 100),
}


def usable_recommendations(values: Mapping[str, Any]) -> dict[str, Any]:
    """Advice that is out of range is dropped, so that it cannot stop a model from running."""
    listed = values.get(BANNED)
    banned = [x for x in listed if type(x) is int and x >= 0] if isinstance(listed, list) else []
    return ({BANNED: banned} if banned else {}) | {
        name: int(value) if name == "top_k" else float(f"{value:.6g}")
        for name, (least, most) in _LIMITS.items()
        if isinstance(value := values.get(name), int | float) and least <= value <= most
    }
