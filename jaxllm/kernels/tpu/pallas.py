"""What all the TPU's kernels use."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

Ref = Any  # a Pallas reference to memory, or a pytree of them
Interpret = Any  # False, True, or the settings of one of Pallas's interpreters

CORE_MEMORY = 60 << 20  # bytes to ask for; TPUs have 64 MiB or more from v5 on
SUBLANES, LANES = 8, 128  # the shape of a register


def padded(x: Array, axis: int, multiple: int) -> Array:
    return jnp.pad(x, [(0, -size % multiple * (i == axis)) for i, size in enumerate(x.shape)])
