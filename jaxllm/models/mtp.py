"""A model's own multi-token prediction head, which guesses the token after next.

The head is a model of one layer, with a KV cache of its own. Entry i of its row joins the main
model's normed output for token i with the embedding of token i + 1:

    x, cache = decoder.hidden_states(model, tokens, at, cache)
    y, own = mtp.hidden_states(head, next_tokens, mtp.normed(model, x, at.real), own_at, own)
    logits = decoder.logits(head, y, at.real)

To look further ahead, pass it its own guess and its own normed output.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.kernels.interface import Count, Heads, Placement
from jaxllm.kernels.quantized import Tensor
from jaxllm.kv.paged import Cache
from jaxllm.models.build import build_model
from jaxllm.models.config import ModelConfig
from jaxllm.models.decoder import LayerData, run_layer
from jaxllm.models.layers.kind import Tensors, linear, norm
from jaxllm.models.layers.ops import Hidden, Ops, Weights
from jaxllm.models.model import Model

SHARED = ("embedding.weight", "head.weight")  # with the main model


@dataclass(frozen=True)
class MtpConfig(ModelConfig):
    @classmethod
    def of(cls, model: ModelConfig) -> "MtpConfig":
        """The head's layer is like the last one in which the model attends."""
        layer = model.layers[max(model.owners(Heads))]
        return cls(**vars(replace(model, layers=(layer,))))

    def tensors(self) -> Tensors:
        hidden = self.hidden_size
        joined = norm("token_norm", hidden) | norm("hidden_norm", hidden)
        return super().tensors() | joined | linear("join", hidden, 2 * hidden)


def build(model: Model, config: ModelConfig, read: Callable[[str], Tensor]) -> Model:
    """The head beside its model, from the `config` and `read` of `checkpoint.mtp()`."""
    own = zip(SHARED, (model.embedding, model.head), strict=True)
    shared = {name: weights.weight for name, weights in own if weights}
    return build_model(config, read, model.kernels, model.positions, shared)


def beside(head: Model, model: Model) -> Model:
    """The head, with the embedding and output matrix that `model` has now."""
    embedding, output = (x and Weights(x.weight) for x in (model.embedding, model.head))
    return head.replace(embedding=embedding, head=output)


def normed(model: Model, x: Hidden, count: Count) -> Hidden:
    """The output of a model or of its head, as the head takes it."""
    return _ops(model, count).norm(x, model.final_norm)


def hidden_states(
    head: Model, tokens: Int[Array, " tokens"], hidden: Hidden, at: Placement, cache: Cache
) -> tuple[Hidden, Cache]:
    """`hidden` is the normed output for the token before each of `tokens`."""
    config, ops, others = head.config, _ops(head, at.real), head.others
    embedded = head.kernels.look_up(head.embedding.weight, tokens, config.hidden_size)
    halves = ops.norm(embedded, others["token_norm"]), ops.norm(hidden, others["hidden_norm"])
    x = ops.linear(jnp.concatenate(halves, 1), others["join"])
    static, pools = (config.layers[0], head.kernels, config.norm_eps), (*cache.keys, *cache.values)
    data = LayerData(head.layers[0], head.ropes[0], at)
    x, (keys, values), _ = run_layer(*static, data, x, pools)
    return x, cache.replace(keys=(keys,), values=(values,))


def _ops(model: Model, count: Count) -> Ops:
    return Ops(model.kernels, model.config.norm_eps, jnp.stack([0, count]))
