"""The draws of one step, as a pure function of the samplers' states and the logits.

Every way of running them calls the same function of one row, and gives the same bits.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int, UInt32

from jaxllm import pytrees
from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling import chain, common
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.rows import lowest_of_rows
from jaxllm.sampling.state import SamplerState, accept
from jaxllm.sampling.transforms import Stack, apply_one

StepLogits = Float[Array, "outputs vocab"]
# For one transfer: a token, then the bits of its log-probability, of mu, and perhaps of its sampled
# log-probability. All are -1 where none was drawn.
Drawn = Int[Array, "draws width"]
# The rows of the sequences that drew, their new states, and the results.
RowUpdates = tuple[Int[Array, " sequences"], SamplerState, Drawn]

_ROW, _AFTER = 0, 2  # columns of the table


class Draws(pytrees.PyTreeNode):
    """Each line of `table` asks for one draw, and lines of -1 pad its end. The columns are:

    - the sampler's row in `params` and in the states;
    - which of the step's logits to draw from;
    - -1 for a sequence's first draw, else a drafted token that the line before must have drawn;
    - 0 for no transform, else one more than its place among all that `transforms` stack.
    """

    params: SamplerParams  # of every row
    table: Int[Array | np.ndarray, "draws 4"]
    masks: UInt32[Array, "draws words"] | None
    kernels: SamplerKernels = pytrees.field(pytree_node=False)
    transforms: tuple[Stack, ...]
    sampled_logprobs: bool = pytrees.field(default=False, pytree_node=False)

    @property
    def width(self) -> int:
        return 3 + self.sampled_logprobs

    def __call__(self, states: SamplerState, logits: StepLogits) -> tuple[SamplerState, Drawn]:
        if not self.kernels.rows_at_once:
            return self._one_by_one(states, logits)
        if self.transforms:
            rows, new, results = self._in_waves(states, logits)
        else:
            branches = self._at_once, self._in_waves
            rows, new, results = lax.cond(self._all_common(), *branches, states, logits)
        # Inside a branch, XLA would copy the whole table of states in order to change it.
        return jax.tree.map(partial(_with_rows, rows), states, new), results

    def _one_by_one(self, states: SamplerState, logits: StepLogits) -> tuple[SamplerState, Drawn]:
        """XLA sees the same shapes in any batch, and skips the padding."""
        lines, after = jnp.arange(len(self.table)), self.table[:, _AFTER]
        count = (self.table[:, _ROW] >= 0).sum()

        def draw_next(carry: tuple[Array, SamplerState, Drawn]) -> tuple:
            line, states, results = carry
            row = self.table[line, _ROW]
            state, result = self._draw(logits, line, _row(states, row))
            # The rest of a draft is skipped once a token differs from it.
            due = (lines > line) & (after < 0) | (lines == line + 1) & (after == result[0])
            return (
                lines.min(where=due, initial=count),
                with_row(states, row, state),
                results.at[line].set(result),
            )

        start = jnp.int32(0), states, self._no_results()
        return lax.while_loop(lambda carry: carry[0] < count, draw_next, start)[1:]

    def _in_waves(self, states: SamplerState, logits: StepLogits) -> RowUpdates:
        """Every sequence's first draw at once, then the next of those whose drafts still hold."""
        done = len(self.table)  # the line of a sequence that has no more to draw
        rows = jnp.append(self.table[:, _ROW], -1)
        after = jnp.append(self.table[:, _AFTER], -1)

        def draw_next(line: Array, state: SamplerState) -> tuple[Array, SamplerState, Array]:
            busy = line < done
            # A sequence that is done borrows another's line, which wakes no further stage.
            line = jnp.where(busy, line, lowest_of_rows(line))
            new, result = self._draw(logits, line, state)
            held = busy & (after[line + 1] >= 0) & (after[line + 1] == result[0])
            state = jax.tree.map(partial(jnp.where, busy), new, state)
            return jnp.where(held, line + 1, done), state, result

        def wave(carry: tuple[Array, SamplerState, Drawn]) -> tuple:
            lines, own, results = carry
            following, own, drawn = jax.vmap(draw_next)(lines, own)
            return following, own, results.at[lines].set(drawn, mode="drop")

        sequences = min(done, len(states.mu))
        [firsts] = jnp.nonzero((rows >= 0) & (after < 0), size=sequences, fill_value=done)
        start = firsts, _rows(states, rows[firsts]), self._no_results()
        return rows[firsts], *lax.while_loop(lambda carry: carry[0].min() < done, wave, start)[1:]

    def _at_once(self, states: SamplerState, logits: StepLogits) -> RowUpdates:
        """A single wave of the common sampler."""
        rows = jnp.asarray(self.table)[: len(states.mu), _ROW]
        draw = jax.vmap(partial(self._draw, logits, is_common=True))
        own, drawn = draw(jnp.arange(len(rows)), _rows(states, rows))
        drawn = jnp.where(rows[:, None] >= 0, drawn, -1)
        return rows, own, jnp.concatenate([drawn, self._no_results()[len(rows) :]])

    def _all_common(self) -> Array:
        rows, after = self.table[:, _ROW], self.table[:, _AFTER]
        return (common.is_common(self.params)[rows] & (after < 0) | (rows < 0)).all()

    def _draw(
        self, logits: StepLogits, line: Array, state: SamplerState, is_common: bool = False
    ) -> tuple[SamplerState, Int[Array, " width"]]:
        row, output, _, which = _row(self.table, line)
        params, transform = _row(self.params, row), sequential_vmap(apply_one)
        state, (token, logprob), sampled = chain.draw(
            common.specialized(params) if is_common else params,
            state,
            _row(logits, output),
            _row(self.masks, line),
            # A caller's own arithmetic keeps its bits only if XLA always sees one row.
            partial(transform, self.transforms, which) if self.transforms else None,
            self.kernels,
            common.run_stages if is_common else chain.run_stages,
        )
        floats = jnp.stack([logprob, state.mu, sampled][: self.width - 1])
        return accept(state, token), jnp.append(token, lax.bitcast_convert_type(floats, jnp.int32))

    def _no_results(self) -> Drawn:
        return jnp.full((len(self.table), self.width), -1, jnp.int32)


def _row(table: Any, row: Any) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, row, keepdims=False), table)


_rows = jax.vmap(_row, (None, 0))


def with_row(table: Any, row: Any, values: Any) -> Any:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, row, 0), table, values
    )


def _with_rows(rows: Int[Array, " sequences"], table: Array, values: Array) -> Array:
    """A row of -1 is left out."""
    return table.at[rows].set(values, mode="drop", wrap_negative_indices=False)
