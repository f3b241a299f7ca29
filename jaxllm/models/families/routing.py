"""DeepSeek-V3's way of routing to experts, which other families took over with its settings."""

from typing import Any

from jaxllm.errors import ModelError
from jaxllm.models.families.common import experts
from jaxllm.models.families.family import EXPERT_KEYS
from jaxllm.models.families.settings import Settings
from jaxllm.models.layers.experts import Experts
from jaxllm.models.layers.mlp import Mlp
from jaxllm.models.layers.router import Router

ROUTING_KEYS = EXPERT_KEYS | {
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}


def sigmoid_experts(settings: Settings, each: Mlp, **changes: Any) -> Experts:
    groups = settings.size("n_group", 1)
    router = Router(
        sigmoid=True,
        renormalize=settings.flag("norm_topk_prob", True),
        selection_bias=True,
        groups=groups,
        chosen_groups=settings.size("topk_group", 1, most=groups),
        scale=settings.number("routed_scaling_factor", 1.0),
    )
    if "n_routed_experts" in settings:
        settings = Settings(settings.values | {"num_experts": settings.size("n_routed_experts")})
    ffn = experts(settings, each, router=router, **changes)
    size, rest = divmod(ffn.count, groups)
    if rest or size * router.chosen_groups < ffn.chosen or (size < 2 and groups > 1):
        raise ModelError(
            f"{ffn.chosen} of {ffn.count} experts cannot be chosen from {router.chosen_groups} "
            f"of {groups} equal groups of two or more"
        )
    return ffn
