"""The kernels for TPUs, in Pallas."""

from dataclasses import dataclass

from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.tpu.attention import attend, cell_shape
from jaxllm.kernels.tpu.linear import multiply
from jaxllm.kernels.tpu.norm import normalize


@dataclass(frozen=True)
class TpuKernels(AcceleratorKernels):
    platform: str = "tpu"

    pool_types = ("float32", "bfloat16")  # the vector unit has no float16
    _multiply = staticmethod(multiply)
    _attend = staticmethod(attend)
    _normalize = staticmethod(normalize)

    def cell_shape(self, kv_heads: int, head_dim: int) -> tuple[int, int]:
        return cell_shape(kv_heads * head_dim)
