"""The file that holds a prompt cache or a conversation: safetensors, versioned and checksummed."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from jaxllm.deferred import Deferred, text_field
from jaxllm.errors import CacheFileError
from jaxllm.files import snapshot_tensors
from jaxllm.files.disk import replacing
from jaxllm.kv.snapshot import Snapshot

FORMAT = "jaxllm-prompt-cache"
VERSIONS = "1", "2"
STEERED = "steer:"  # in `Identity.weights`, before the digest of a request's vectors

# Fingerprints and files hold these names in this order, whatever becomes of the classes below.
_IDENTITY_FIELDS = ("weights", "tokenizer", "cache_type", "backend", "revision")
_HEADER_FIELDS = (
    *("model", "identity", "evaluated", "text", "settings"),
    *("prompt_length", "grammar_start", "held", "mu", "messages"),
)


@dataclass(frozen=True)
class Identity:
    """All that decides a model's bits."""

    weights: str = text_field()  # hashed when it is first read, if an update gave them
    tokenizer: str
    cache_type: str
    backend: str
    revision: str  # of the back end's arithmetic
    former_tokenizer: str | None = field(default=None, compare=False)  # before it was corrected

    def to_json(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in _IDENTITY_FIELDS}

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64_hexdigest(json.dumps(list(self.to_json().values())).encode())
        return f"{self.backend}-{self.cache_type}-{digest}"

    @property
    def lazy_fingerprint(self) -> str | Deferred:
        deferred = isinstance(vars(self)["weights"], Deferred)
        return Deferred(lambda: self.fingerprint) if deferred else self.fingerprint

    def with_adapter(self, digest: str) -> "Identity":
        """Or with steering, or both, as a request's `variant` says."""
        if not digest:
            return self

        def weights() -> str:
            return f"{self.weights}+{digest}"

        deferred = isinstance(vars(self)["weights"], Deferred)
        return replace(self, weights=cast(str, Deferred(weights)) if deferred else weights())


@dataclass(frozen=True)
class SavedState:
    """All that an exact continuation needs.

    The sampler's key and history follow from the seed and sample number in `settings` and from
    `tokens`, so only mu is kept beside them.
    """

    model: str
    identity: Identity
    tokens: tuple[int, ...]  # every token so far, those shifted out too
    evaluated: int  # how many of them have been through the model
    snapshot: Snapshot
    text: str
    settings: dict[str, Any]
    prompt_length: int
    grammar_start: int  # the reply, and so its grammar, began at this token
    held: bytes  # text not yet shown
    mu: float | None
    messages: list[dict[str, Any]] | None = None  # of a conversation
    reply: dict[str, Any] | None = None  # the format of an unfinished reply with thoughts or tools


def write(path: str | os.PathLike[str], state: SavedState) -> None:
    path = Path(path)
    check_target(path, state.identity, spare_conversation=state.messages is None)
    version, tensors = snapshot_tensors.flatten(state.snapshot)
    tensors["history"] = np.array(state.tokens, np.int32)
    fields = {name: getattr(state, name) for name in _HEADER_FIELDS}
    fields |= {"identity": state.identity.to_json(), "held": state.held.hex()}
    fields |= {"reply": state.reply} if state.reply else {}
    header = json.dumps(fields | {"prefix": state.snapshot.prefix})
    metadata = {"format": FORMAT, "version": version, "state": header}
    try:
        with replacing(path) as partial:
            checksum = {"checksum": _checksum(header, tensors)}
            partial.write_bytes(safetensors.numpy.save(tensors, metadata | checksum))
    except OSError as error:
        raise CacheFileError(f"cannot write {path}: {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise CacheFileError(f"cannot write {path}: {error}") from None


def read(path: str | os.PathLike[str], identity: Identity | None = None) -> SavedState:
    """Reads a file, and refuses it if it was made for something else than `identity`."""
    path = Path(path)
    with _open(path) as file:
        metadata = file.metadata()
        try:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if _checksum(metadata["state"], tensors) != metadata["checksum"]:
                raise ValueError("its checksum does not match")
            state = _assemble(metadata["version"], json.loads(metadata["state"]), tensors)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CacheFileError(f"{path} is corrupted: {error}") from None
    if identity:
        check_source(path, state, identity)
    return state


def check_source(path: str | os.PathLike[str], state: SavedState, identity: Identity) -> None:
    _check_identity(Path(path), state.identity.to_json(), state.model, identity)


def is_absent(path: str | os.PathLike[str]) -> bool:
    """An empty file counts as none, as `mktemp` leaves one."""
    try:
        return not Path(path).stat().st_size and Path(path).is_file()
    except OSError:
        return True


def check_target(path: Path, identity: Identity, spare_conversation: bool) -> None:
    """Refuses to write over anything but this model's own cache."""
    folder = Path(os.path.realpath(path)).parent
    if not os.path.isdir(folder):  # noqa: PTH112
        raise CacheFileError(f"cannot write {path}: its folder does not exist")
    # Renaming over a file ignores its permissions, so they are honoured here.
    protected = os.path.exists(path) and not path.stat().st_mode & 0o222  # noqa: PTH110
    if protected or not os.access(folder, os.W_OK):
        raise CacheFileError(f"cannot write {path}: it or its folder is write-protected")
    if is_absent(path):
        return
    with _open(path) as file:
        try:
            header = json.loads(file.metadata()["state"])
            _check_identity(path, header["identity"], header["model"], identity)
        except (KeyError, TypeError, ValueError):
            raise CacheFileError(f"{path} is corrupted; it was left as it is") from None
    if spare_conversation and header.get("messages") is not None:
        raise CacheFileError(f"{path} is a saved conversation; name another file")


def _open(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():
            raise CacheFileError(f"{path} is not a regular file")
        with path.open("rb") as raw:
            looks_ours = raw.read(25)[8:].startswith(b'{"__metadata__"')
        file = safetensors.safe_open(path, framework="numpy")
    except OSError as error:
        raise CacheFileError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError:
        problem = "truncated or corrupted" if looks_ours else "not a jaxllm prompt cache"
        raise CacheFileError(f"{path} is {problem}; it was left as it is") from None
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise CacheFileError(f"{path} is not a jaxllm prompt cache; it was left as it is")
    if (version := metadata.get("version")) not in VERSIONS:
        raise CacheFileError(
            f"{path} has format version {version}, "
            f"and this jaxllm reads {' and '.join(VERSIONS)}: upgrade jaxllm"
        )
    return file


def _check_identity(path: Path, stored: dict[str, str], model: str, identity: Identity) -> None:
    differences = {
        "weights": f"for another model ({model})",
        "tokenizer": "with another tokenizer",
        "cache_type": f"with cache type {stored['cache_type']}, not {identity.cache_type}",
        "backend": f"on the {stored['backend']} back end, not {identity.backend}",
    }
    theirs, ours = (x.split(f"+{STEERED}")[0] for x in (stored["weights"], identity.weights))
    if theirs == ours:
        differences["weights"] = "with other steering vectors"
    elif theirs.split("+")[0] == ours.split("+")[0]:
        differences["weights"] += " or adapter"
    # Earlier releases ran a GPU on other kernels. What those saved is evaluated afresh.
    on_accelerator = identity.backend in ("gpu", "tpu")
    if stored["backend"] == "gpu" or (stored["backend"] == "xla" and on_accelerator):
        del differences["backend"]
    if stored["tokenizer"] == identity.former_tokenizer:
        del differences["tokenizer"]
    for name, difference in differences.items():
        if stored[name] != getattr(identity, name):
            raise CacheFileError(f"{path} was made {difference}; name another file")


def _assemble(version: str, fields: dict[str, Any], tensors: dict[str, np.ndarray]) -> SavedState:
    snapshot = snapshot_tensors.assemble(version, tensors, fields.pop("prefix"))
    fields["identity"] = Identity(**fields["identity"])
    fields["held"] = bytes.fromhex(fields["held"])
    state = SavedState(**fields, tokens=tuple(tensors["history"].tolist()), snapshot=snapshot)
    cells = len(snapshot.tokens)
    if not 0 <= snapshot.prefix <= cells <= state.evaluated <= len(state.tokens):
        raise ValueError("its parts disagree")
    if not cells or snapshot.pos.min() < 0 or min(state.tokens) < 0:
        raise ValueError("it is empty, or has a negative position or token")
    return state


def _checksum(header: str, tensors: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
