"""Run by test_tunix.py, in tunix's environment, with the folders of five tiny models."""

import functools
import sys

import jax
import numpy as np
import optax
import qwix
import transformers
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models.gemma import model as gemma2
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common, rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

import jaxllm
from jaxllm.integrations.tunix import Rollout

HEADS = {"num_layers": 1, "embed_dim": 64, "hidden_dim": 96}
HEADS |= {"num_heads": 4, "head_dim": 16, "num_kv_heads": 2}
LLAMA = HEADS | {"vocab_size": 320, "rope_theta": 1_000_000, "norm_eps": 1e-5}
SAMPLING = RolloutConfig(max_tokens_to_generate=6, max_prompt_length=16, temperature=1.0)
PROMPTS = ["Once upon a time", "The user"]


def load(folder):
    return jaxllm.load(folder, context=64, cache_type="f32", progress=False)


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|im_start|>")


def with_lora(actor):
    paths = ".*_proj|.*_einsum"
    provider = qwix.LoraProvider(module_path=paths, rank=2, alpha=3.0)
    return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(0))


def assert_samples(rollout, actor):
    out, pad = rollout.generate(PROMPTS, SAMPLING), rollout.pad_id()
    replies = np.array([[*row, *[pad] * (6 - len(row))] for row in out.tokens])
    ours = np.asarray(rollout.get_per_token_logps(out.left_padded_prompt_tokens, replies))
    for row, reported in enumerate(out.logprobs):
        assert ours[row, : len(reported)].tolist() == reported.tolist()
    theirs = common.compute_per_token_logps(
        *nnx.split(actor), out.left_padded_prompt_tokens, replies, pad, rollout.eos_id()
    )
    np.testing.assert_allclose(ours, np.where(replies != pad, theirs, 0), atol=1e-3)


def check_grpo(folder, llm, mesh, lora):
    """Two steps of tunix's own learner, on two devices."""
    actor = create_model_from_safe_tensors(folder, llama.ModelConfig(**LLAMA), mesh, np.float32)
    actor = with_lora(actor) if lora else actor
    loaded, fingerprints = llm.fingerprint, []

    def reward(prompts, completions, **_):
        assert len(set(completions)) == len(completions)
        fingerprints.append(llm.fingerprint)
        return [float(len(text)) for text in completions]

    training = rl_cluster.RLTrainingConfig(
        actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=4
    )
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=functools.partial(Rollout, llm=llm, lora_alpha=3.0),
        training_config=training,
        rollout_config=SAMPLING,
    )
    cluster = rl_cluster.RLCluster(
        actor=actor, tokenizer=tokenizer_of(folder), cluster_config=config
    )
    algorithm = GRPOConfig(num_generations=2, num_iterations=2, beta=0.0)
    GRPOLearner(cluster, algorithm, reward).train([{"prompts": np.array(PROMPTS)}] * 2)
    assert (fingerprints[0] == loaded) != lora  # so every tensor came through tunix unchanged
    assert len({*fingerprints, llm.fingerprint}) == 3
    assert_samples(cluster.rollout, cluster.actor_trainer.model)


def check_family(folder, actor):
    """The actor's weights are random, and none are the folder's."""
    state, random = nnx.state(actor, nnx.Param), np.random.default_rng(0)
    nnx.update(actor, jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype("f4"), state))
    tokenizer = TokenizerAdapter(tokenizer_of(folder))
    rollout = Rollout(llm=load(folder), rollout_actor=actor, tokenizer=tokenizer, lora_alpha=3.0)
    assert_samples(rollout, actor)


def main(*folders):
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 1), ("fsdp", "tp"))
    for lora in False, True:
        llm = load(folders[0])
        with jax.set_mesh(mesh):
            check_grpo(folders[0], llm, mesh, lora)
    gemma, rngs = HEADS | {"num_embed": 320, "sliding_window_size": 64}, nnx.Rngs(0)
    second = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    second |= {"final_logit_softcap": 5.0, "attn_logits_soft_cap": 2.0}
    second |= {"attention_types": [gemma2.AttentionType.LOCAL_SLIDING]}
    experts = LLAMA | {"hidden_dim": 32, "num_experts": 4, "num_experts_per_tok": 2}
    actors = [
        qwen2.Qwen2(qwen2.ModelConfig(**LLAMA), rngs=rngs),
        qwen3.Qwen3(qwen3.ModelConfig(**experts), rngs=rngs),
        gemma2.Gemma(gemma2.ModelConfig(**gemma | second), rngs=rngs),
        with_lora(gemma3.Gemma3(gemma3.ModelConfig(**gemma, param_dtype=np.float32), rngs=rngs)),
    ]
    for folder, actor in zip(folders[1:], actors, strict=True):
        check_family(folder, actor)


if __name__ == "__main__":
    main(*sys.argv[1:])
