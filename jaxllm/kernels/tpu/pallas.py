"""Names that all the TPU's kernels use."""

from typing import Any

Ref = Any  # a Pallas reference to memory, or a pytree of them
Interpret = Any  # False, True, or the settings of one of Pallas's interpreters

CORE_MEMORY = 60 << 20  # bytes to ask for; TPUs have 64 MiB or more from v5 on
