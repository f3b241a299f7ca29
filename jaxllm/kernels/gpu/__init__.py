"""The kernels for GPUs, in Pallas on Triton.

JAX has deprecated that lowering in favour of Mosaic GPU. Triton stays for now because one kernel
serves every card from Ampere on, and because it can gather scattered cells; Mosaic GPU needs a
kernel for each generation. Where it no longer compiles, the first-use check falls back on `xla`.
"""

from dataclasses import dataclass

from jaxllm.kernels.accelerator import AcceleratorKernels
from jaxllm.kernels.gpu.attention import attend
from jaxllm.kernels.gpu.linear import multiply
from jaxllm.kernels.gpu.norm import normalize


@dataclass(frozen=True)
class GpuKernels(AcceleratorKernels):
    platform: str = "gpu"

    pool_types = ("float32", "float16", "bfloat16")
    _multiply = staticmethod(multiply)
    _attend = staticmethod(attend)
    _normalize = staticmethod(normalize)
