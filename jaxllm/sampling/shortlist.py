"""The common sampler on the few blocks of the vocabulary in which a token can survive it.

The best k tokens lie in the k blocks with the highest peaks. Once top-k has run, every other block
adds only zeros to a sum, so leaving those blocks out changes no bit, and saves some twenty passes
over the vocabulary.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxllm.kernels.interface import SamplerKernels
from jaxllm.sampling import common
from jaxllm.sampling.params import SamplerParams
from jaxllm.sampling.stage import Logits, largest, mirrored
from jaxllm.sampling.state import SamplerState

BLOCKS, BLOCK = 64, 32  # on the list, and the tokens in each


def pays(vocab_size: int, kernels: SamplerKernels) -> bool:
    return kernels.sums_in_lanes and not kernels.rows_at_once and vocab_size > 4 * BLOCKS * BLOCK


def suffices(params: SamplerParams) -> Bool[Array, ""]:
    """A greedy draw needs only the best token, which none of the common filters drops."""
    few = (params.top_k > 0) & (params.top_k <= BLOCKS)
    return common.is_common(params) & (few | (params.temperature == 0))


def run_stages(
    logits: Logits, params: SamplerParams, state: SamplerState, kernels: SamplerKernels
) -> Logits:
    """What `common.run_stages` gives, where a shortlist `suffices`."""
    blocks = jnp.pad(logits, (0, -len(logits) % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)
    # Unlike `highest`, this may miss a NaN. It is several times as fast, and `draw` finds any.
    peaks = mirrored(mirrored(blocks.view(jnp.int32)).max(1)).view(jnp.float32)
    listed = largest(peaks, BLOCKS)[1].sort()  # ties go to the lower id
    kept = common.run_stages(blocks[listed].ravel(), params, state, kernels).reshape(-1, BLOCK)
    blocks = jnp.full_like(blocks, -jnp.inf).at[listed].set(kept, mode="promise_in_bounds")
    return blocks.ravel()[: len(logits)]
