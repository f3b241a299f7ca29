"""The settings of the catalog's tiny models that have recurrent layers."""

LINEAR, FULL = "linear_attention", "full_attention"


QWEN = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
QWEN |= {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
QWEN |= {"vocab_size": 352}  # the converter's tokenizer adds tokens of its own
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}
# These are padded in the state. llama.cpp runs only keys and values of one size.
QWEN_PADDED = {"linear_key_head_dim": 24, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 3}
QWEN_NEXT = {name: x for name, x in QWEN.items() if name != "rope_parameters"} | QWEN_EXPERTS
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4}

GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
GRANITE |= {"attention_multiplier": 0.2}
GRANITE_HYBRID = GRANITE | {"layer_types": [LINEAR, FULL], "position_embedding_type": "nope"}
GRANITE_HYBRID |= {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32}
GRANITE_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
GRANITE_EXPERTS = {"num_local_experts": 4, "intermediate_size": 32, "shared_intermediate_size": 64}
GRANITE_BIASED = {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True}
GRANITE_BIASED |= {"time_step_limit": [0.9, 1.6], "position_embedding_type": "rope"}

NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
NEMOTRON |= {"chunk_size": 32, "num_hidden_layers": 3}
NEMOTRON_EXPERTS = {"layers_block_type": [LINEAR, FULL, "moe"], "n_routed_experts": 8}
NEMOTRON_EXPERTS |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
NEMOTRON_EXPERTS |= {"routed_scaling_factor": 2.5, "moe_latent_size": 32}
# The converter takes any model whose config mentions experts for one that has them.
NEMOTRON_PUBLISHED = {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3}
NEMOTRON_PUBLISHED |= dict.fromkeys(("layers_block_type", "n_group", "topk_group"))
NEMOTRON_PUBLISHED |= dict.fromkeys(("num_experts_per_tok", "n_routed_experts"))

LFM2 = {"layer_types": ["conv", FULL], "intermediate_size": 130, "block_multiple_of": 32}
