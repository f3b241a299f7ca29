"""Several adapters of one linear layer, of which each token takes one or none.

Tokens are sorted by their adapters as they are by their experts, so any number of adapters of one
rank make two products, and each token gets the bits that its adapter gives alone.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxllm import pytrees
from jaxllm.kernels.interface import LayerKernels
from jaxllm.kernels.matrix import Matrix

PerToken = Int[Array, " tokens"]


class AdapterStack(pytrees.PyTreeNode):
    """Those of one rank. For a stack of experts, each member has a matrix for each expert."""

    down: Any  # a Matrix, or an embedding's Float[Array, "members vocab rank"]
    up: Matrix
    scales: Float[Array, "members outputs"] | None  # DoRA's
    members: tuple[int, ...] = pytrees.field(pytree_node=False)  # the adapters' numbers

    def adapted(
        self,
        kernels: LayerKernels,
        y: Float[Array, "tokens outputs"],
        x: Float[Array, "tokens inputs"] | PerToken,
        adapters: PerToken,
        bounds: Int[Array, " bounds"],
    ) -> Float[Array, "tokens outputs"]:
        """y is the layer's own product with x, or what an embedding has for the ids x."""
        places, matrices = jnp.arange(len(y)), len(bounds) - 1
        matches: Bool[Array, "tokens members"] = adapters[:, None] == np.array(self.members)
        member, taken = matches.argmax(1), matches.any(1) & (places < bounds[-1])
        matrix = member * matrices + (places[:, None] >= bounds[1:-1]).sum(1)
        count = len(self.members) * matrices
        matrix = jnp.where(taken, matrix, count)
        order = jnp.argsort(matrix)
        own = (matrix < jnp.arange(count + 1)[:, None]).sum(1, dtype=jnp.int32)

        if isinstance(self.down, Matrix):
            low = kernels.linear(x[order], self.down, own)
        else:
            low = self.down[member, x][order]
        new = y + kernels.linear(low, self.up, own)[jnp.argsort(order)]
        if self.scales is not None:
            new = kernels.multiply_add(new, self.scales[member], 0.0)
        return jnp.where(taken[:, None], new, y)
