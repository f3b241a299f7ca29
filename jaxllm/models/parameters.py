"""A model's weights as float arrays under readable names, whatever the back end's layout."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxllm.errors import InputError
from jaxllm.kernels import Kernels
from jaxllm.kernels.matrix import PLAIN_TYPES, Matrix, Reordered
from jaxllm.models.layers.ops import Weights

if TYPE_CHECKING:
    from jaxllm.models.model import Model

Shape = tuple[int, ...]
Stored = Matrix | Reordered | Array


class Entry(NamedTuple):
    stored: Stored
    shape: Shape

    @property
    def quantized(self) -> bool:
        matrix = self.stored.matrix if isinstance(self.stored, Reordered) else self.stored
        return isinstance(matrix, Matrix) and matrix.kind not in PLAIN_TYPES


def entries(model: "Model") -> dict[str, Entry]:
    """Every tensor of the model and of its adapter, as it is stored."""
    found: dict[str, Entry] = {}

    def note(name: str, entry: Entry) -> Stored:
        return found.setdefault(name, entry).stored

    _mapped(model, note)
    return found


def read(model: "Model", patterns: Sequence[str]) -> dict[str, Array]:
    floats = {name: entry for name, entry in entries(model).items() if not entry.quantized}
    return {name: _floats(model.kernels, *floats[name]) for name in matching(floats, patterns)}


def matching(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """All of them, if there are no patterns."""
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(fnmatchcase(x, pattern) for x in names):
            some = ", ".join([*names][1:4])
            raise InputError(f"the pattern {pattern!r:.60} matches none of the names {some}, ...")
    return [name for name in names if any(fnmatchcase(name, x) for x in patterns or ["*"])]


def replaced(model: "Model", params: Mapping[str, ArrayLike]) -> "Model":
    if not isinstance(params, Mapping):
        kind = type(params).__name__
        raise InputError(f"the weights must be a dict like model.params(), not a {kind}")
    known = entries(model)
    for name, array in params.items():
        _check(name, array, known)
    new = {name: _stored(model.kernels, known[name].stored, x) for name, x in params.items()}
    return _mapped(model, lambda name, entry: new.get(name, entry.stored))


def require_alike(model: "Model", old: "Model") -> None:
    """But for their adapters, the two must hold arrays of the same shapes, types and places."""

    def described(model: "Model") -> dict[str, Any]:
        own = {name: x.stored for name, x in entries(model).items() if ".lora_" not in name}
        return jax.tree.map(lambda x: (x.shape, x.dtype.name, x.devices()), own)

    try:
        ours, theirs = described(old), described(model)
    except (AttributeError, KeyError, TypeError):
        raise InputError("the model holds something else than weights; use with_params") from None
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise InputError(f"{name} differs from the loaded one in shape, type or devices")


def _check(name: str, array: Any, known: Mapping[str, Entry]) -> None:
    if name not in known:
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"did you mean {close[0]}?" if close else "see model.params()"
        raise InputError(f"the model has no weight named {name!r:.60}; {hint}")
    if known[name].quantized:
        raise InputError(f"{name} is quantized and cannot be replaced; train an adapter on it")
    is_array = isinstance(array, (jax.Array, np.ndarray))
    if not is_array or not jnp.issubdtype(array.dtype, jnp.floating):
        kind = getattr(array, "dtype", type(array).__name__)
        raise InputError(f"{name} must be a JAX or NumPy array of floats, not {kind}")
    if jnp.shape(array) != known[name].shape:
        raise InputError(f"{name} has shape {jnp.shape(array)}, but must have {known[name].shape}")


@partial(jax.jit, static_argnums=(0, 2))
def _floats(kernels: Kernels, stored: Any, shape: Shape) -> Array:
    """Never the model's own buffer, which an optimizer's step might donate."""
    if not isinstance(stored, Matrix):
        return stored.copy()
    values = kernels.values(stored, shape[-1]).mT
    if stored.master is not None:
        values -= lax.stop_gradient(stored.master) - stored.master
    return values.reshape(shape)


def _stored(kernels: Kernels, old: Any, array: Any) -> Stored:
    traced = isinstance(array, jax.core.Tracer)
    place = lax.with_sharding_constraint if traced and kernels.sharding() else jax.device_put
    if not isinstance(old, Matrix):
        return place(jnp.array(array, jnp.float32), kernels.sharding())
    planes = place(_planes(kernels, old, array), kernels.sharding("panels"))
    master = array.reshape(-1, *array.shape[-2:]).astype(jnp.float32) if traced else None
    return old.replace(planes=planes, master=master)


@partial(jax.jit, static_argnums=0)
def _planes(kernels: Kernels, old: Matrix, array: Array) -> dict[str, Array]:
    return kernels.repack(old, lax.stop_gradient(array).reshape(-1, *array.shape[-2:])).planes


def _mapped(model: "Model", change: Callable[[str, Entry], Stored]) -> "Model":
    """The model with `change` applied to each tensor."""
    shapes = model.config.tensor_shapes()

    def each(role: str, weights: Weights | None) -> Any:
        def new(name: str, stored: Any, *shape: int) -> Any:
            return None if stored is None else change(name, Entry(stored, shape or stored.shape))

        if weights is None:
            return None
        # A tied head is apart from the embedding only in order to have an adapter of its own.
        name = "embedding.weight" if role == "head" and model.config.tied else f"{role}.weight"
        fields = {"weight": new(name, weights.weight, *shapes[name])}
        fields["bias"] = new(f"{role}.bias", weights.bias)
        fields["adapter_scale"] = new(f"{role}.lora_scale", weights.adapter_scale)
        if weights.adapter:
            (*stack, _, inputs), (down, up) = shapes[name], weights.adapter
            table = not isinstance(down, Matrix)  # an embedding's, which is looked up
            rank = down.shape[1] if table else down.outputs
            fields["adapter"] = (
                new(f"{role}.lora_down", down, *(down.shape if table else (*stack, rank, inputs))),
                new(f"{role}.lora_up", up, *stack, up.outputs, rank),
            )
        return weights._replace(**fields)

    def every(prefix: str, owner: Mapping[str, Weights]) -> dict[str, Weights]:
        return {role: each(prefix + role, weights) for role, weights in owner.items()}

    return model.replace(
        embedding=each("embedding", model.embedding),
        position_embedding=each("positions", model.position_embedding),
        others=every("", model.others),
        layers=tuple(every(f"layers.{index}.", x) for index, x in enumerate(model.layers)),
        final_norm=each("final_norm", model.final_norm),
        head=each("head", model.head),
    )
