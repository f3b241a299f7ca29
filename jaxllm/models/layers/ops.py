"""The kernels as a layer calls them: bound to one model and one run of tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxllm.display import brief
from jaxllm.kernels.interface import AttentionParams, Count, Function, Placement
from jaxllm.kernels.interface.layers import Inputs, Normed
from jaxllm.kernels.interface.recurrent import RecurrentKernels
from jaxllm.kernels.matrix import Reordered
from jaxllm.models.layers.adapter_stack import AdapterStack

Hidden = Float[Array, "tokens hidden"]


class Weights(NamedTuple):
    """Of one linear layer or norm."""

    weight: Any  # a Matrix or a Reordered one, or a norm's Float[Array, " size"]
    bias: Float[Array, " size"] | None = None
    adapter: tuple[Any, Any] | None = None  # LoRA's two small matrices, down and up
    adapter_scale: Float[Array, " size"] | None = None  # DoRA's, of each output before the bias
    stacks: tuple[AdapterStack, ...] = ()  # in place of those two, if each token has its own

    def __repr__(self) -> str:
        return brief(self, **self._asdict() | {"stacks": len(self.stacks) or None})

    @property
    def is_adapted(self) -> bool:
        return bool(self.adapter or self.stacks)


LayerWeights = dict[str, Weights]  # by the names that the layer's kinds declare


class Projected(NamedTuple):
    """A linear layer's output, not yet computed, so that one kernel can add the residual too."""

    x: Inputs
    weights: Weights


@dataclass(frozen=True)
class Ops:
    kernels: RecurrentKernels
    norm_eps: float
    bounds: Int[Array, " _"]  # where each matrix of a stack starts among the tokens, then their end
    layer_input: Float[Array, "tokens size"] | None = field(default=None, kw_only=True)
    # The number of each token's adapter, or -1, where weights have stacks of them.
    adapters: Int[Array, " tokens"] | None = field(default=None, kw_only=True)
    # Takes the value at one of the layer's named points, and gives it back, perhaps edited.
    tap: Callable[[str, Array], Array] = field(default=lambda name, x: x, kw_only=True)

    @property
    def real(self) -> Count:
        """How many of the tokens are not padding."""
        return self.bounds[-1]

    def normed(self, x: Hidden, weights: Weights) -> Normed:
        return Normed(x, weights.weight, weights.bias, self.norm_eps)

    def computed(self, x: Inputs) -> Float[Array, "tokens inputs"]:
        return self.kernels.computed(x, self.real)

    def linear(self, x: Inputs, weights: Weights) -> Float[Array, "tokens outputs"]:
        return self.linears(x, [weights])[0]

    def linears(self, x: Inputs, several: list[Weights]) -> list[Float[Array, "tokens _"]]:
        if any(weights.is_adapted for weights in several):
            x = self.computed(x)

        def finish(y: Array, weights: Weights) -> Array:
            if weights.adapter:
                y = self._adapted(y, self._multiply(x, [weights.adapter[0]])[0], weights)
            y = self._each_adapted(y, x, weights)
            return y if weights.bias is None else y + weights.bias

        return list(map(finish, self._multiply(x, [each.weight for each in several]), several))

    def look_up(
        self, table: Weights, rows: Int[Array, " tokens"], size: int
    ) -> Float[Array, "tokens size"]:
        y = self._each_adapted(self.kernels.look_up(table.weight, rows, size), rows, table)
        return self._adapted(y, table.adapter[0][rows], table) if table.adapter else y

    def _adapted(self, y: Array, low: Float[Array, "tokens rank"], weights: Weights) -> Array:
        assert weights.adapter
        y += self._multiply(low, [weights.adapter[1]])[0]
        scale = weights.adapter_scale
        return y if scale is None else self.multiply_add(y, scale, 0.0)

    def _each_adapted(self, y: Array, x: Any, weights: Weights) -> Array:
        for stack in weights.stacks:
            assert self.adapters is not None
            y = stack.adapted(self.kernels, y, x, self.adapters, self.bounds)
        return y

    def _multiply(
        self, x: Inputs, matrices: list[Any], residual: Hidden | None = None
    ) -> list[Float[Array, "tokens _"]]:
        if not any(isinstance(matrix, Reordered) for matrix in matrices):
            return self.kernels.fused_linears(x, matrices, self.bounds, residual)
        x = self.computed(x)
        pairs = [
            (m.inputs(x, self.bounds), m.matrix) if isinstance(m, Reordered) else (x, m)
            for m in matrices
        ]
        return [self._multiply(own, [matrix], residual)[0] for own, matrix in pairs]

    def add(
        self,
        residual: Hidden,
        y: Hidden | Projected,
        post_norm: Weights | None = None,
        multiplier: float = 1.0,
    ) -> Hidden:
        plain = isinstance(y, Projected) and y.weights.bias is None and not y.weights.is_adapted
        if plain and not post_norm and multiplier == 1:
            return self._multiply(y.x, [y.weights.weight], residual)[0]  # type: ignore[union-attr]
        y = self.output(y, post_norm)
        return residual + y if multiplier == 1 else self.multiply_add(y, multiplier, residual)

    def output(self, y: Hidden | Projected, post_norm: Weights | None = None) -> Hidden:
        """A block's, by itself. Adding it to the stream gives the bits that `add` gives at once."""
        y = self.linear(*y) if isinstance(y, Projected) else y
        return self.norm(y, post_norm) if post_norm else y

    def norm(self, x: Array, weights: Weights) -> Array:
        return self.kernels.norm(x, weights.weight, weights.bias, self.norm_eps, self.real)

    def activate(self, function: Function, x: Array, factor: Array | None = None) -> Array:
        return self.kernels.apply(function, x, factor, self.real)

    def log_softmax(self, x: Array) -> Array:
        return self.kernels.log_softmax(x)

    def multiply_add(self, a: Array, b: ArrayLike, c: ArrayLike) -> Array:
        return self.kernels.multiply_add(a, b, c)


@dataclass(frozen=True)
class MixerOps(Ops):
    """Adds the two ways in which a token can see the earlier ones of its sequence."""

    at: Placement
    rope: Float[Array, "positions rope_dims"]

    def attend(
        self, q: Array, k: Array, v: Array, pools: tuple[Array, Array], params: AttentionParams
    ) -> tuple[Array, tuple[Array, Array]]:
        mixed, keys, values = self.kernels.attention(q, k, v, *pools, self.at, params)
        return mixed, (keys, values)

    def recur(
        self,
        update: Callable[[Array, Array], tuple[Array, Array]],
        x: Float[Array, "tokens *inputs"],
        states: Float[Array, "sequences *state"],
    ) -> tuple[Float[Array, "tokens *outputs"], Float[Array, "sequences *state"]]:
        """Runs `state, y = update(state, x)` one token at a time, so chunks change no bit."""
        return self.kernels.recur(update, x, states, self.at)
