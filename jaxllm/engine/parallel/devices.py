"""Which devices hold which copy of the model."""

from typing import Any

import jax

from jaxllm.errors import InputError, argument
from jaxllm.options import number

MAX_DEVICES = 1 << 16


def arrange(tensor_parallel: int, data_parallel: int) -> list[list[Any]]:
    """The devices of each replica. There are none to choose if the model is to run on just one."""
    size = number("tensor_parallel", tensor_parallel, 1, MAX_DEVICES)
    replicas = number("data_parallel", data_parallel, 1, MAX_DEVICES)
    if (needed := size * replicas) == 1:
        return []
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    hosts, local = jax.process_count(), jax.local_device_count()
    both = argument("tensor_parallel", size), argument("data_parallel", replicas)
    asked = f"{' with '.join(both)} takes {needed} devices"
    if hosts > 1 and needed != len(devices):
        raise InputError(
            f"{asked}, but {hosts} hosts must use all their {len(devices)}: "
            f"make the two numbers multiply to {len(devices)}"
        )
    if needed > len(devices):
        advice = (
            f"set JAX_NUM_CPU_DEVICES={needed}" if devices[0].platform == "cpu" else "add hosts"
        )
        raise InputError(f"{asked}, but JAX sees {len(devices)}: ask for fewer, or {advice}")
    if hosts > 1 and size % local and local % size:
        raise InputError(
            f"replicas of {size} devices do not fit hosts of {local}: "
            f"use a {argument('tensor_parallel')} that divides {local} or is a multiple of it"
        )
    return [devices[first : first + size] for first in range(0, needed, size)]


def on_this_host(devices: list[Any]) -> bool:
    return any(device.process_index == jax.process_index() for device in devices)
