"""A snapshot as the named tensors of a prompt cache, in each version of the format."""

import itertools

import numpy as np

from jaxllm.kv.snapshot import Snapshot

Tensors = dict[str, np.ndarray]


def flatten(snapshot: Snapshot) -> tuple[str, Tensors]:
    """In the oldest version that can hold it, which earlier releases read too."""
    version, tensors = "1", {"pos": snapshot.pos, "tokens": snapshot.tokens}
    if snapshot.held.all() and not snapshot.states and len({x.shape for x in snapshot.pools}) == 1:
        tensors["contents"] = np.stack(snapshot.pools)
    else:
        half = len(snapshot.pools) // 2
        lists = {"keys": snapshot.pools[:half], "values": snapshot.pools[half:]}
        lists |= {f"states.{length}": own for length, own in snapshot.states.items()}
        tensors |= {f"{name}.{i}": x for name, own in lists.items() for i, x in enumerate(own)}
        version, tensors["held"] = "2", snapshot.held
    return version, {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def assemble(version: str, tensors: Tensors, prefix: int) -> Snapshot:
    """Raises `KeyError` or `ValueError` if a part is missing or does not fit the others."""

    def listed(name: str) -> tuple[np.ndarray, ...]:
        names = (f"{name}.{index}" for index in itertools.count())
        return tuple(tensors[x] for x in itertools.takewhile(tensors.__contains__, names))

    pos, tokens = tensors["pos"], tensors["tokens"]
    if version == "1":
        pools, held = tuple(tensors["contents"]), np.ones(len(tokens), bool)
    else:
        pools, held = listed("keys") + listed("values"), tensors["held"].astype(bool)
    lengths = {int(name.split(".")[1]) for name in tensors if name.startswith("states.")}
    states = {length: listed(f"states.{length}") for length in sorted(lengths)}
    counts = len(tokens), held.sum()
    if not all(0 < length <= len(tokens) for length in lengths):
        raise ValueError("it has a recurrent state from outside its text")
    if not pos.shape == held.shape == (len(tokens),) or any(len(x) not in counts for x in pools):
        raise ValueError("its parts disagree")
    return Snapshot(pools, pos, tokens, prefix, held, states)
