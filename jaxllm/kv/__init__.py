"""The KV cache and its sequence operations. All are pure and work under `jit`."""

from jaxllm.kv.append import Status, append
from jaxllm.kv.attention import attend
from jaxllm.kv.cache import KVCache
from jaxllm.kv.operations import copy, divide, keep, remove, reorder, shift
from jaxllm.kv.picture import picture

__all__ = [
    "KVCache",
    "Status",
    "append",
    "attend",
    "copy",
    "divide",
    "keep",
    "picture",
    "remove",
    "reorder",
    "shift",
]
