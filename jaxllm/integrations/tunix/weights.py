"""The state of tunix's Llama, Qwen and Gemma models, under the names of `Model.params`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxllm.errors import InputError
from jaxllm.models import parameters
from jaxllm.models.model import Model

# The matrices that each holds, and the axes of its inputs.
_MATRICES: dict[str, tuple[str, tuple[int, ...]]] = {
    "embedder.input_embedding": ("embedding", (1,)),
    "lm_head.w": ("head", (0,)),
    "attn.q_proj.w": ("query", (0,)),
    "attn.k_proj.w": ("key", (0,)),
    "attn.v_proj.w": ("value", (0,)),
    "attn.o_proj.w": ("output", (0, 1)),
    "attn.q_einsum.w": ("query", (1,)),
    "attn.kv_einsum.w": ("key value", (2,)),
    "attn.qkv_einsum.w": ("query key value", (2,)),
    "attn.attn_vec_einsum.w": ("output", (0, 1)),
    "mlp.router.kernel": ("router", (0,)),
    **{f"mlp.{name}_proj.kernel": (name, (0,)) for name in ("gate", "up", "down")},
    **{f"mlp.{name}_proj": (name, (1,)) for name in ("gate", "up", "down")},  # of experts
}
_VECTORS = {
    "final_norm.w": "final_norm.weight",
    "input_layernorm.w": "attention_norm.weight",
    "post_attention_layernorm.w": "mlp_norm.weight",
    "attn.q_norm.w": "query_norm.weight",
    "attn.k_norm.w": "key_norm.weight",
    **{f"attn.{name[0]}_bias": f"{name}.bias" for name in ("query", "key", "value")},
}
_NORMS_LESS_ONE = {
    "final_norm.scale": "final_norm",
    "pre_attention_norm.scale": "attention_norm",
    "post_attention_norm.scale": "attention_post_norm",
    "post_attn_norm.scale": "attention_post_norm",
    "pre_ffw_norm.scale": "mlp_norm",
    "post_ffw_norm.scale": "mlp_post_norm",
    "attn._query_norm.scale": "query_norm",
    "attn._key_norm.scale": "key_norm",
}


def updated(model: Model, state: nnx.State, lora_alpha: float | None) -> Model:
    """The model with these weights, and with an adapter if they hold LoRA's factors."""
    home = model.kernels.sharding() or jax.local_devices()[0]
    params: dict[str, jax.Array] = {}
    for path, variable in nnx.to_flat_state(state):
        depth = 2 if path[0] == "layers" else 0
        prefix, name = "".join(f"{x}." for x in path[:depth]), ".".join(map(str, path[depth:]))
        array = jax.device_put(_whole(variable.get_value()), home)
        params |= {prefix + own: x for own, x in _converted(name, array, lora_alpha).items()}

    known = parameters.entries(model)
    if new := {k: x for k, x in params.items() if k.endswith(".lora_down") and k not in known}:
        matrices = [name.replace("lora_down", "weight") for name in new]
        model = model.with_lora(*matrices, rank=len(next(iter(new.values()))))
        known = parameters.entries(model)
    stacks = {name: x.shape for name, x in known.items() if len(x.shape) == 3}
    return model.with_params(
        {
            k: x.reshape(stacks[k][0], -1, x.shape[-1]) if k in stacks else x
            for k, x in params.items()
        }
    )


def _whole(array: Array) -> Array:
    """Gathered on its own mesh: JAX would take shards to other devices by way of the host."""
    if not isinstance(sharding := getattr(array, "sharding", None), NamedSharding):
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(sharding.mesh, PartitionSpec()))


@partial(jax.jit, static_argnums=(0, 2))
def _converted(name: str, array: Array, lora_alpha: float | None) -> dict[str, Array]:
    stem, _, factor = name.partition("_lora_")
    if name in _VECTORS:
        return {_VECTORS[name]: array}
    if name in _NORMS_LESS_ONE:
        return {f"{_NORMS_LESS_ONE[name]}.weight": array.astype(jnp.float32) + 1}
    if stem not in _MATRICES:
        raise InputError(f"the actor has a weight, {name}, that the rollout engine does not know")
    roles, inputs = _MATRICES[stem][0].split(), _MATRICES[stem][1]
    if not factor:
        width = math.prod(array.shape[axis] for axis in inputs)
        rows = jnp.moveaxis(array, inputs, range(-len(inputs), 0)).reshape(-1, width)
        leaf, parts = "weight", jnp.split(rows, len(roles))
    elif lora_alpha is None:
        raise InputError("the actor has LoRA: give the rollout engine its alpha, as lora_alpha=")
    elif factor == "a":  # [*inputs, rank]
        leaf, parts = "lora_down", [array.reshape(-1, array.shape[-1]).T] * len(roles)
    else:  # [rank, *outputs]
        up = array.reshape(len(array), -1).T.astype(jnp.float32) * (lora_alpha / len(array))
        leaf, parts = "lora_up", jnp.split(up, len(roles))
    return {f"{role}.{leaf}": part for role, part in zip(roles, parts, strict=True)}
