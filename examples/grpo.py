"""GRPO with optax and Orbax: teaches a model to write in capitals, by reward alone.

    python examples/grpo.py FOLDER [LEARNING_RATE]

Run it again to resume from the checkpoint in FOLDER. A learning rate of 0 is the control.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rain cats music bread winter trains books rivers chess tea stars bees sleep maps"
PROMPTS = [f"Write a sentence about {topic}.\n" for topic in TOPICS.split()]
TRAINING, HELD_OUT = PROMPTS[:10], PROMPTS[10:]
GROUP = 8  # replies to each prompt, which are ranked against each other


def reward(text):
    """A count, since the share of capitals is highest for a reply such as "A:"."""
    return sum(map(str.isupper, text))


def sample(llm, prompts, seed, max_tokens):
    replies = llm.generate(prompts, n=GROUP, seed=seed, temperature=1, max_tokens=max_tokens)
    return replies, np.array([reward(reply.text) for reply in replies]).reshape(-1, GROUP)


def as_arrays(replies, width):
    """The tokens, and the sampler's log-probability of each that it drew, or else NaN."""
    tokens, old = np.zeros((len(replies), width), int), np.full((len(replies), width), np.nan)
    for row, reply in enumerate(replies):
        start, end = len(reply.prompt_ids), len(reply.prompt_ids) + len(reply.tokens)
        tokens[row, :end], old[row, start:end] = reply.prompt_ids + reply.tokens, reply.logprobs
    return tokens, old[:, 1:]


def loss(weights, model, tokens, old, advantages):
    drawn, new = ~jnp.isnan(old), jaxllm.logprobs(model.with_params(weights), tokens)
    ratios = jnp.exp(jnp.where(drawn, new - old, 0))
    gains = jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
    return -gains.mean(where=drawn), ratios


def main(folder, learning_rate=2e-3, name=MODEL, steps=24, max_tokens=8):
    llm = jaxllm.load(name, context=64, slots=4 * GROUP)
    model, optimizer = llm.model.with_lora("*.down.*", rank=4), optax.adam(float(learning_rate))
    width = max(len(llm.tokenizer.encode(prompt)) for prompt in PROMPTS) + max_tokens

    @jax.jit
    def learn(state, model, *batch):
        gradients, ratios = jax.grad(loss, has_aux=True)(state["weights"], model, *batch)
        updates, moments = optimizer.update(gradients, state["moments"])
        return {
            "weights": optax.apply_updates(state["weights"], updates),
            "moments": moments,
        }, ratios

    weights = model.params("*.lora_*")
    state = {"weights": weights, "moments": optimizer.init(weights)}
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(Path(folder).resolve(), options=options) as checkpoints:
        if done := checkpoints.latest_step() or 0:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        llm.update(model.with_params(state["weights"]))
        for step in range(done + 1, steps + 1):
            # All that is random follows from the step's number, so a resumed run is the same run.
            prompts = np.random.default_rng(step).choice(TRAINING, 2, replace=False).tolist()
            replies, rewards = sample(llm, prompts, step, max_tokens)
            centred = rewards - rewards.mean(1, keepdims=True)
            advantages = (centred / (centred.std(1, keepdims=True) + 1e-4)).reshape(-1, 1)
            state, ratios = learn(state, model, *as_arrays(replies, width), advantages)
            assert (ratios == 1).all()  # the trainer has the sampler's very bits
            llm.update(state["weights"])
            checkpoints.save(step, args=ocp.args.StandardSave(state))
            print(f"step {step}: reward {rewards.mean():.3f} {replies[0].text!r}", flush=True)

    held_out = sample(llm, HELD_OUT, 0, max_tokens)[1].mean()
    print(f"held-out reward {held_out:.3f}, fingerprint {llm.fingerprint}")
    return held_out, state


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
