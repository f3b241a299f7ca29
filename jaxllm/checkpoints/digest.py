"""The digest of a model's settings and weights, whatever format they came in.

A digest is for ever. Release 0.1.0 held some GGUF types in wider forms and hashed those, so a model
that it could open is still hashed in them.
"""

from collections.abc import Iterable

import numpy as np
import xxhash
from tqdm import tqdm

from jaxllm.checkpoints.checkpoint import Checkpoint
from jaxllm.checkpoints.weights import planes_of
from jaxllm.checkpoints.weights.released import FAMILIES, ONCE_FLOAT32, WIDENED, as_released
from jaxllm.display import is_watched
from jaxllm.files.disk import cache_folder
from jaxllm.files.store import Store
from jaxllm.kernels.matrix import PLAIN_KINDS
from jaxllm.kernels.quantized import Quantized, Tensor


class Digest:
    """Takes the tensors in the order of `config.tensors()`, as they are loaded.

    Or it takes no tensor, but the `own` and `kinds` of an earlier one that took them all.
    """

    def __init__(self, checkpoint: Checkpoint, own: str = "", kinds: Iterable[str] = ()) -> None:
        self._checkpoint, self.own, self.kinds = checkpoint, own, set(kinds)
        self._hasher = xxhash.xxh3_128(checkpoint.config.canonical().encode())

    def add(self, tensor: Tensor) -> None:
        if len(tensor.shape) < 2:  # vectors are used as float32, and some formats store them so
            tensor = np.asarray(tensor, np.float32)
        kind = tensor.kind if isinstance(tensor, Quantized) else PLAIN_KINDS[tensor.dtype.name]
        self.kinds.add(kind)
        self._hasher.update(kind.encode())
        for _, plane in sorted(planes_of(tensor).items()):
            self._hasher.update(np.ascontiguousarray(plane).view(np.uint8).data)
        self.own = self._hasher.hexdigest()

    @property
    def revision(self) -> str:
        """What to add to the kernels' revision: the same values as float32 give other bits."""
        compact = sorted(self.kinds & ONCE_FLOAT32)
        return f", compact {' '.join(compact)}" if compact else ""

    def result(self, progress: bool) -> str:
        adapter, weights = self._checkpoint.adapter, self._of_weights(progress)
        return f"{weights}+{adapter.digest}" if adapter else weights

    def _of_weights(self, progress: bool) -> str:
        """Widening takes a while, so its digest is kept, under that of the weights as they are."""
        family = self._checkpoint.settings.get("model_type")
        if family not in FAMILIES or not self.kinds & WIDENED:
            return self.own
        digests = Store(cache_folder() / "digests", limit=1e6)
        return digests.kept(self.own, lambda: self._widened(progress)).hex()

    def _widened(self, progress: bool) -> bytes:
        wide, names = Digest(self._checkpoint), self._checkpoint.config.tensors()
        for name in tqdm(names, "hashing", leave=False, disable=not (progress and is_watched())):
            wide.add(as_released(self._checkpoint.read(name)))
        return wide._hasher.digest()


def digest_of(checkpoint: Checkpoint) -> str:
    digest = Digest(checkpoint)
    for name in checkpoint.config.tensors():
        digest.add(checkpoint.read(name))
    return digest.result(progress=False)
