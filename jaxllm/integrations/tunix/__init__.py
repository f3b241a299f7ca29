"""A rollout engine for tunix, which trains the actor while jaxllm samples from it.

ClusterConfig(rollout_engine=functools.partial(Rollout, llm=jaxllm.load(name)), ...)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxllm.api import LLM
from jaxllm.errors import InputError
from jaxllm.integrations.tunix.weights import updated
from jaxllm.sampling.state import seed_words
from jaxllm.scoring import logprobs


class Rollout(BaseRollout):
    """`llm` is the same model as the actor. It gets the actor's weights now, and after each step.

    An actor with LoRA needs the `lora_alpha` that it was made with, which its state does not hold.
    """

    def __init__(
        self,
        *,
        llm: LLM,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Any = None,
        rollout_config: RolloutConfig | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        self.llm = llm
        self._actor, self._tokenizer, self._lora_alpha = rollout_actor, tokenizer, lora_alpha
        self._samples = 0  # drawn so far, so that no two replies share their noise
        self.update_params(nnx.state(rollout_actor, nnx.Param))

    def generate(
        self, prompts: list[str], rollout_config: RolloutConfig, **options: Any
    ) -> RolloutOutput:
        """A reply keeps its end token, so that the actor learns when to stop."""
        config, rows = rollout_config, [self._encode(prompt) for prompt in prompts]
        if (longest := max(map(len, rows))) > config.max_prompt_length:
            raise InputError(f"a prompt has {longest} tokens; raise max_prompt_length to that")
        if not self._samples:  # tunix restores a checkpoint only after it has made this engine
            self.update_params(nnx.state(self._actor, nnx.Param))
        first, self._samples = self._samples, self._samples + len(rows)
        requests = [{"prompt": row, "sample": n} for n, row in enumerate(rows, first)]
        with jax.set_mesh(None):  # the LLM has devices of its own
            replies = self.llm.generate(requests, **self._options(config) | options)
        padding = [[self.pad_id()] * (config.max_prompt_length - len(row)) for row in rows]
        return RolloutOutput(
            text=[reply.text for reply in replies],
            logits=None,
            tokens=[np.array(reply.tokens, np.int32) for reply in replies],
            left_padded_prompt_tokens=np.array([*map(list.__add__, padding, rows)], np.int32),
            logprobs=[np.array(reply.logprobs, np.float32) for reply in replies],
        )

    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "batch prompt"], completion_tokens: Int[Array, "batch new"]
    ) -> Float[Array, "batch new"]:
        """Those that `generate` reported, bit for bit, and 0 for padding."""
        tokens = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        real = tokens != self.pad_id()
        packed = np.take_along_axis(tokens, np.argsort(~real, axis=1, stable=True), axis=1)
        with jax.set_mesh(None):
            scores = np.asarray(logprobs(self.llm.model, packed, real.sum(1)))
        spread = np.take_along_axis(scores, (real.cumsum(1) - 2).clip(0), axis=1)
        return jnp.asarray(np.where(real, spread, 0)[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """`params` may be any part of the actor's state."""
        with jax.set_mesh(None):
            self.llm.update(updated(self.llm.model, params, self._lora_alpha))

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Given the actor, tunix would take the weights for shared, and never send new ones."""

    def _encode(self, prompt: str) -> list[int]:
        """As tunix's own sampler does, which takes a BOS id of 0 for none."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + self._tokenizer.encode(prompt))

    def _options(self, config: RolloutConfig) -> dict[str, Any]:
        """To tunix, a `top_p` of None means greedy."""
        high, low = jax.device_get(seed_words(0 if config.seed is None else config.seed)).tolist()
        return {
            "max_tokens": config.max_tokens_to_generate,
            "temperature": 0 if config.top_p is None else config.temperature,
            "top_p": config.top_p,
            "top_k": max(config.top_k or 0, 0),
            "seed": high << 32 | low,
            "stop_token_ids": config.eos_tokens or [self.eos_id()],
        }
