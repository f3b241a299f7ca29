"""The backward pass of products with weights.

It widens one matrix at a time to float32. Only a matrix with a `master` gets a gradient, so a
frozen one costs half as much.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.interface import Layout
from jaxllm.kernels.matrix import Matrix, operand_type

Inputs = Float[Array, "tokens inputs"]
Outputs = Float[Array, "tokens outputs"]

_FEWEST_ROWS, _MOST_ROWS = 16, 512  # of a tile, which is about one expert's share of the tokens


def look_up_backward(
    dy: Inputs, matrix: Matrix, outputs: Int[Array, " tokens"]
) -> tuple[Matrix | None, None]:
    if matrix.master is None:
        return None, None
    return _cotangent(matrix, jnp.zeros_like(matrix.master).at[0, outputs].add(dy)), None


def linears_backward(
    layout: Layout, dys: list[Outputs], x: Inputs, matrices: list[Matrix], bounds: Array
) -> tuple[Inputs, list[Matrix | None], None]:
    dx, cotangents = jnp.zeros_like(x), []
    for dy, matrix in zip(dys, matrices, strict=True):
        if len(bounds) == 2:
            [weights] = layout.values(matrix, x.shape[1])
            own, dw = _product(matrix, dy, weights.T), _product(matrix, dy.T, x)[None]
        else:
            own, dw = _of_stack(layout, dy, x, matrix, bounds)
        dx += own
        cotangents.append(None if matrix.master is None else _cotangent(matrix, dw))
    return dx, cotangents, None


def _of_stack(
    layout: Layout, dy: Outputs, x: Inputs, stack: Matrix, bounds: Int[Array, " bounds"]
) -> tuple[Inputs, Float[Array, "matrices outputs inputs"]]:
    """Each matrix sees only its own rows. On a CPU, `lax.ragged_dot` would multiply them all."""
    tile = min(max(len(x) // (len(bounds) - 1), _FEWEST_ROWS), _MOST_ROWS)
    trained = stack.master is not None

    def by_matrix(dx: Array, each: tuple[dict[str, Array], Array, Array]) -> tuple[Array, Array]:
        planes, start, end = each
        matrix = stack.replace(planes={name: plane[None] for name, plane in planes.items()})
        [weights] = layout.values(matrix, x.shape[1])

        def by_tile(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            dx, dw = sums
            rows = start + index * tile + jnp.arange(tile)
            rows = jnp.where(rows < end, rows, len(x))
            own_dy, own_x = (a.at[rows].get(mode="fill", fill_value=0) for a in (dy, x))
            dx = dx.at[rows].set(_product(stack, own_dy, weights.T), mode="drop")
            return dx, dw + _product(stack, own_dy.T, own_x) if trained else dw

        dw = jnp.zeros(weights.T.shape if trained else ())
        return lax.fori_loop(0, -((start - end) // tile), by_tile, (dx, dw))

    return lax.scan(by_matrix, jnp.zeros_like(x), (stack.planes, bounds[:-1], bounds[1:]))


def _product(matrix: Matrix, a: Array, b: Array) -> Array:
    """With operands as wide as those of the matrix's forward product in the xla back end."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else operand_type(matrix.kind)
    return jnp.dot(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _cotangent(matrix: Matrix, gradient: Array) -> Matrix:
    return jax.tree.map(lambda _: None, matrix).replace(master=gradient)
