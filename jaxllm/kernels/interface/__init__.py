"""What a back end provides, as five interfaces. Code that needs only one of them names that one.

A kernel's result for one token depends on that token alone, bit for bit. Code outside the kernels
may move, compare and select floats, and use single additions and multiplications. A product that
feeds a sum goes through `multiply_add`, or XLA would fuse the two on some machines only.
"""

from jaxllm.kernels.interface.elementwise import Count, Function
from jaxllm.kernels.interface.identity import Heads, KernelIdentity, Needs
from jaxllm.kernels.interface.layers import (
    Activated,
    AttentionParams,
    Inputs,
    LayerKernels,
    Normed,
    Placement,
    Pool,
)
from jaxllm.kernels.interface.layout import Layout, Panels, Part, Zeros, panel_shape
from jaxllm.kernels.interface.recurrent import RecurrentKernels
from jaxllm.kernels.interface.sampler import SamplerKernels

__all__ = [
    "Activated",
    "AttentionParams",
    "Count",
    "Function",
    "Heads",
    "Inputs",
    "KernelIdentity",
    "Kernels",
    "LayerKernels",
    "Layout",
    "Needs",
    "Normed",
    "Panels",
    "Part",
    "Placement",
    "Pool",
    "RecurrentKernels",
    "SamplerKernels",
    "Zeros",
    "panel_shape",
]


class Kernels(RecurrentKernels, SamplerKernels, Layout, KernelIdentity):
    """A whole back end. Instances are hashable values, passed to `jit` as static data."""
