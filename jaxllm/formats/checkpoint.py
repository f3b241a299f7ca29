"""What every model format opens to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from jaxllm.kernels.quantized import Tensor
from jaxllm.models.config import ModelConfig
from jaxllm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """A model whose headers are read and checked, and whose weights are still on disk."""

    config: ModelConfig
    tokenizer: Tokenizer
    # Reads one of `config.tensor_shapes()`: float32, float16, bfloat16 or quantized.
    read: Callable[[str], Tensor]
    nbytes: int  # of all tensors, as `read` returns them
    recommended: Mapping[str, float] = field(default_factory=dict)  # sampler settings, by name
