"""The TPU's kernels run compiled on a TPU, and in Pallas's interpreter anywhere else."""

from jaxllm.kernels import XlaKernels
from jaxllm.kernels.tpu import TpuKernels
from tests.kernel_support import PLATFORM

TPU = TpuKernels(interpret=PLATFORM != "tpu")
XLA = XlaKernels("tpu")
