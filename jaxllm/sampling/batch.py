"""The draws of one step, as a pure function of the samplers' states and the logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jaxllm.kernels import Kernels
from jaxllm.sampling.chain import Transform, sample
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.state import SamplerState, accept


class Draws(struct.PyTreeNode):
    params: SamplerParams  # of every row
    # A row, an output, a token that the draw before must have drawn, and a transform; or -1.
    table: Int[Array | np.ndarray, "outputs 4"]
    masks: UInt32[Array, "outputs words"]
    kernels: Kernels = struct.field(pytree_node=False)
    transforms: tuple[Transform, ...] = struct.field(pytree_node=False)

    def __call__(
        self, states: SamplerState, logits: Float[Array, "outputs vocab"]
    ) -> tuple[SamplerState, Int[Array, "outputs 3"]]:
        """Each draw gives a token and the bits of its log-probability and mu, for one transfer.

        Draws run one at a time, so that each sees the same shapes in any batch.
        """

        places, after = jnp.arange(len(self.table)), self.table[:, 2]
        count = (self.table[:, 0] >= 0).sum()

        def draw_next(
            carry: tuple[Array, SamplerState, Array],
        ) -> tuple[Array, SamplerState, Array]:
            index, states, drawn = carry
            row, output, _, which = self.table[index]

            def transform(logits: Array, state: SamplerState) -> Array:
                return lax.switch(
                    which, [lambda logits, _: logits, *self.transforms], logits, state
                )

            state, (token, logprob) = sample(
                _row(self.params, row),
                _row(states, row),
                logits[output],
                mask=self.masks[index],
                transform=transform if self.transforms else None,
                kernels=self.kernels,
            )
            floats = lax.bitcast_convert_type(jnp.stack([logprob, state.mu]), jnp.int32)
            # The rest of a draft is skipped once a token differs from it.
            due = (places > index) & (after < 0) | (places == index + 1) & (after == token)
            return (
                places.min(where=due, initial=count),
                with_row(states, row, accept(state, token)),
                drawn.at[index].set(jnp.append(token, floats)),
            )

        start = jnp.int32(0), states, jnp.full((len(self.table), 3), -1, jnp.int32)
        return lax.while_loop(lambda carry: carry[0] < count, draw_next, start)[1:]


def _row(table: Any, row: Any) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, keepdims=False), table)


def with_row(table: Any, row: Any, values: Any) -> Any:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, row, 0), table, values
    )
