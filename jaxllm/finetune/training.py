"""The training loop. Each step depends on the settings, its number and the state before it."""

import dataclasses
import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xxhash
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from tqdm import tqdm

from jaxllm import scoring
from jaxllm.checkpoints import Checkpoint, PathLike, peft
from jaxllm.errors import InputError
from jaxllm.finetune.checkpoints import open_checkpoints
from jaxllm.finetune.examples import Example, Packed, pack, read_examples, run_width
from jaxllm.loading import load
from jaxllm.models.adapters import Adapter, Factors, attach, fresh_factors
from jaxllm.models.model import Model
from jaxllm.options import number

MOST_HELD_OUT = 200  # lines, of those that are set aside unasked
Vector = Float[Array, " parameters"]  # all the factors, end to end


@dataclass(frozen=True)
class Recipe:
    steps: int = 200
    batch_size: int = 8  # examples a step
    learning_rate: float = 2e-4
    rank: int = 8
    alpha: float = 16.0
    attention_only: bool = False
    context: int = 512
    seed: int = 0

    def __post_init__(self) -> None:
        for name, limits in _LIMITS.items():
            number(name, getattr(self, name), *limits)


_LIMITS = {
    "steps": (1, 10**8),
    "batch_size": (1, 4096),
    "learning_rate": (1e-9, 1.0),
    "rank": (1, 512),
    "alpha": (1e-3, 1e4),
    "context": (2, 8192),
    "seed": (0, 2**32 - 1),
}


class Report(NamedTuple):
    """Losses are in nats for each learned token."""

    step: int
    training_loss: float | None  # the mean of the steps since the last report
    held_out_loss: float


def train(
    base: Checkpoint,
    data: PathLike,
    folder: PathLike,
    recipe: Recipe,
    *,
    held_out: PathLike | None = None,
    save_every: int = 50,
    chat_template: str | None = None,
    base_name: str = "",
) -> Generator[Report, None, None]:
    """Trains an adapter into `folder`, going on from its last checkpoint if it has one.

    Reports at the start and after each checkpoint.
    """
    if base.adapter:
        raise InputError("an adapter cannot be trained further; name its base model")
    context = min(recipe.context, base.config.trained_context)
    llm = load(base, context=context, slots=1, chat_template=chat_template)
    lines = read_examples(data, llm)
    lines, spare = (lines, read_examples(held_out, llm)) if held_out else _set_aside(lines, recipe)
    examples, unseen = ([example for line in part for example in line] for part in (lines, spare))
    modules = peft.list_modules(base, mlp=not recipe.attention_only)
    learner = Learner(llm.model, modules, recipe, run_width(examples, context))
    folder = Path(folder).expanduser()
    settings = dataclasses.asdict(recipe) | {"data": _digest(examples)}

    with open_checkpoints(folder, settings, llm.engine.inputs.identity) as checkpoints:
        done, state = checkpoints.restore(learner.start)
        yield Report(done, None, learner.loss(state, unseen))
        while done < recipe.steps:
            losses, stop = [], min(done + save_every, recipe.steps)
            shown = {"initial": done, "total": recipe.steps, "leave": False, "disable": None}
            for step in tqdm(range(done, stop), "training", unit="step", **shown):
                state, loss = learner.step(state, _batch(examples, step, recipe))
                if not np.isfinite(state["factors"]).all():
                    raise InputError(f"step {step + 1} gave NaN; try a lower learning rate")
                losses.append(loss)
            checkpoints.save(done := stop, state)
            yield Report(done, math.fsum(losses) / len(losses), learner.loss(state, unseen))
        peft.write_adapter(folder, learner.factors(state), recipe.alpha, base_name)


class Learner:
    """Adam on the factors, with clipped gradients, a short warm-up and then a cosine decay."""

    def __init__(
        self, model: Model, modules: Sequence[peft.Module], recipe: Recipe, width: int
    ) -> None:
        self._width = width
        random = np.random.RandomState(recipe.seed)  # whose numbers no release of NumPy changes
        shapes = {x.name: (sum(x.outputs.values()), x.inputs) for x in modules}
        factors = {name: fresh_factors(x, recipe.rank, random) for name, x in shapes.items()}
        vector, self._unravel = ravel_pytree(factors)
        peak, warm_up = recipe.learning_rate, recipe.steps // 20 + 1
        low = peak / 10
        rate = optax.warmup_cosine_decay_schedule(low, peak, warm_up, recipe.steps + 1, low)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        moments, layout = jax.tree.flatten(optimizer.init(vector))

        def adapter(factors: dict[str, Factors]) -> Adapter:
            parts: dict[tuple[int, str], Factors] = {}
            for module in modules:
                parts |= module.split(factors[module.name], recipe.alpha / recipe.rank)
            return Adapter(parts)

        def loss(vector: Vector, model: Model, run: Packed) -> Float[Array, ""]:
            model = model.with_params(_params(adapter(self._unravel(vector))))
            tokens, targets, learned, starts = map(jnp.asarray, run)
            scores = scoring.of_targets(model, tokens[None], targets[None], starts)
            return -scores[0].sum(where=learned)

        def update(state: dict[str, Any], gradient: Vector) -> dict[str, Any]:
            moments = jax.tree.unflatten(layout, [state[name] for name in _OPTIMIZER])
            change, moments = optimizer.update(gradient, moments)
            return _state(state["factors"] + change, jax.tree.leaves(moments))

        self._model = attach(model, adapter(factors))
        self.start = jax.device_get(_state(vector, moments))
        self._loss, self._gradient = jax.jit(loss), jax.jit(jax.value_and_grad(loss))
        self._update = jax.jit(update)

    def step(self, state: dict[str, Any], batch: list[Example]) -> tuple[dict[str, Any], float]:
        """The state after one update, and the loss before it."""
        loss, gradient, count = 0.0, 0.0, _count(batch)
        for run in pack(batch, self._width):
            run_loss, run_gradient = self._gradient(state["factors"], self._model, run)
            loss, gradient = loss + float(run_loss), gradient + run_gradient
        return jax.device_get(self._update(state, gradient / count)), loss / count

    def loss(self, state: dict[str, Any], examples: list[Example]) -> float:
        runs = pack(examples, run_width(examples, self._model.positions))
        losses = (float(self._loss(state["factors"], self._model, run)) for run in runs)
        return math.fsum(losses) / _count(examples)

    def factors(self, state: dict[str, Any]) -> dict[str, Factors]:
        return jax.device_get(self._unravel(state["factors"]))


_OPTIMIZER = ("adam_steps", "mean", "variance", "schedule_steps")  # the leaves of optax's state


def _state(factors: Vector, moments: Sequence[Array]) -> dict[str, Any]:
    """Named here, so that checkpoints do not depend on how optax nests its state."""
    return {"factors": factors, **dict(zip(_OPTIMIZER, moments, strict=True))}


def _params(adapter: Adapter) -> dict[str, Any]:
    return {
        f"layers.{layer}.{role}.lora_{half}": matrix
        for (layer, role), factors in adapter.factors.items()
        for half, matrix in factors._asdict().items()
    }


def _set_aside(lines: list[Any], recipe: Recipe) -> tuple[list[Any], list[Any]]:
    if len(lines) < 2:
        raise InputError("one line is too few to hold some out; add lines, or give --held-out")
    count = min(max(len(lines) // 10, 1), MOST_HELD_OUT)
    shuffled = [
        lines[index] for index in np.random.RandomState(recipe.seed).permutation(len(lines))
    ]
    return shuffled[count:], shuffled[:count]


def _batch(examples: list[Example], step: int, recipe: Recipe) -> list[Example]:
    """The examples come round again and again, each time in a new order."""
    size = recipe.batch_size
    places = (divmod(index, len(examples)) for index in range(step * size, (step + 1) * size))
    return [examples[_order(len(examples), recipe.seed, epoch)[place]] for epoch, place in places]


@functools.lru_cache(1)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, *divmod(epoch, 2**32)]).permutation(count)


def _count(examples: list[Example]) -> int:
    return sum(sum(example.learned) for example in examples)


def _digest(examples: list[Example]) -> str:
    hasher = xxhash.xxh3_64()
    for example in examples:
        hasher.update(np.array(example, "<i4").tobytes() + b"\xff" * 4)
    return hasher.hexdigest()
