"""The shapes in the pure core's annotations are true.

They are enforced by an import hook, so in a new process, which runs this file as a script. Tracing
a function is enough to check its shapes, so hardly anything is compiled.
"""

import functools
import inspect
import subprocess
import sys
from typing import Any, Self

import beartype
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

CORE = [f"jaxllm.{name}" for name in ("steps", "models", "kv", "sampling", "kernels")]
MODELS = [("gemma2", "q6_k", "f16"), ("gpt2", "bfloat16", "q8_0"), ("qwen3_moe", "q4_k", "f32")]


def test_the_annotated_shapes_hold():
    command = [sys.executable, "-m", __name__]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.stdout == "checked\n", result.stderr


def checker(function):
    # beartype understands `Self` only if it is given a whole class, and the hook gives it methods.
    overrides = beartype.FrozenDict({Self: Any})
    conf = beartype.BeartypeConf(hint_overrides=overrides, is_pep484_tower=True)
    checked = beartype.beartype(function, conf=conf)

    @functools.wraps(function)
    def construct(*args, **fields):
        """JAX also builds pytrees with stand-ins for their arrays."""
        stand_ins = jax.core.ShapedArray, jax.ShapeDtypeStruct
        # JAX cannot sort the keys of a family's table of conversions.
        leaves = jax.tree.leaves({name: x for name, x in fields.items() if name != "convert"})
        abstract = any(isinstance(x, stand_ins) for x in leaves)
        return (function if abstract else checked)(*args, **fields)

    return construct if function.__name__ == "__init__" else checked


def hold_to(interface, backend):
    """The shapes are written on the interface's methods, and not again on each back end's."""

    def checked(declared, method):
        call = functools.wraps(inspect.unwrap(declared))(lambda *args, **kw: method(*args, **kw))
        return jaxtyping.jaxtyped(call, typechecker=checker)

    for name in interface.__abstractmethods__:
        if callable(declared := getattr(interface, name)):
            setattr(backend, name, checked(declared, getattr(backend, name)))


def trace_the_core(backend):
    from jaxllm import kernels, kv, sampling, steps
    from jaxllm.models.build import build_model
    from jaxllm.models.families import model_config
    from tests.core import toy_family  # noqa: F401 (registers it)
    from tests.core.test_released_bits import SHAPE, settings_of, tensor
    from tests.families import hybrids

    def everything(model, cache):
        cache, _ = steps.prefill(model, cache, [1, 2, 3, 4, 5], all_logits=True)
        cache = kv.keep(kv.divide(kv.copy(cache, 0, 1), 0, 0, 4, 2), None, 1)
        cache, out = steps.decode(model, kv.shift(kv.remove(cache, 1, 3), 0, 2, None, 1), [6, 7])
        return out.logits[0]

    def draw(logits):
        params = sampling.SamplerParams()
        state = sampling.accept(sampling.init(params, 0, window=8), np.int32([1, 2]))
        return sampling.sample(params, state, logits, kernels=chosen)

    chosen = kernels.choose(backend)
    hold_to(kernels.Kernels, type(chosen))
    cases = [(settings_of(family), *types) for family, *types in MODELS]
    cases.append((SHAPE | {"model_type": "toy", "head_sizes": [32, 0, 64]}, "float32", "bf16"))
    hybrid = SHAPE | {"num_hidden_layers": 2}
    cases.append((hybrid | hybrids.QWEN | {"model_type": "qwen3_5_text"}, "float32", "f16"))
    for settings, kind, cache_type in cases:
        config = model_config(settings)
        tensors = {name: tensor(name, x, kind) for name, x in config.tensor_shapes().items()}
        model = build_model(config, tensors.get, chosen, positions=16)
        cache = model.new_cache(3, cells=20, cache_type=cache_type)
        logits = jax.eval_shape(everything, model, cache)
    jax.make_jaxpr(draw)(logits)
    cache, _ = steps.prefill(model, cache, [1, 2, 3])
    kv.picture(cache)
    seq, entries = jnp.zeros(3, jnp.int32), jnp.ones((4, 3), jnp.int32)
    model.paged_cache(3, cache_type, 20, 10).listing(seq, entries).placements(seq, seq)

    # The checks are really on: without them, this weight would be broadcast or read past its end.
    with pytest.raises(jaxtyping.TypeCheckError, match="weight"):
        chosen.norm(jnp.ones((4, 8)), jnp.ones(1), None, 1e-6, jnp.int32(4))
    with pytest.raises(jaxtyping.TypeCheckError, match="prefix"):
        cache.replace(prefix=jnp.zeros(2, jnp.int32))


if __name__ == "__main__":
    with jaxtyping.install_import_hook(CORE, "__main__.checker"):
        for backend in ("cpu", "xla"):
            trace_the_core(backend)
    print("checked")
