"""The wider forms in which release 0.1.0 held some GGUF types. Digests still depend on them."""

import numpy as np

from jaxllm.checkpoints.weights.codes import assembled, code_planes, levels_of, values
from jaxllm.kernels.quantized import BLOCKS, FORMATS, Quantized, Tensor

FAMILIES = {"llama", "smollm3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2"}
FAMILIES |= {"gemma3_text", "phi3", "gpt2"}
ONCE_FLOAT32 = {"q4_1", "q5_1", "q2_k", "iq1", "iq2", "iq3_xxs", "iq3_s", "iq4_xs", "mxfp4"}
ONCE_FLOAT32 |= {f"nvfp4_g{block}" for block in BLOCKS}
# These have the same levels and steps in either form, and so their products have the same bits.
_ONCE_WIDER = {"q3_k": "q6_k", "iq4_nl": "q8_0"}
WIDENED = ONCE_FLOAT32 | _ONCE_WIDER.keys()


def as_released(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Quantized) or tensor.kind not in WIDENED:
        return tensor
    if tensor.kind in ONCE_FLOAT32:
        return values(tensor)
    kind = _ONCE_WIDER[tensor.kind]
    codes = (levels_of(tensor) + FORMATS[kind].zero).view(np.uint8)
    return assembled(kind, tensor.planes | code_planes(codes, FORMATS[kind]), tensor.shape[-1])
