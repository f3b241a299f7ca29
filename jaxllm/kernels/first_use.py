"""Trials that a kernel must pass on the device in front of it, before a model relies on it.

A trial runs one kernel on the last few of some tokens, in steps of several sizes. The results must
be close to a reference back end's, and each token's must have the same bits in every step.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.kernels.cells import DTYPES, stored_size
from jaxllm.kernels.cpu import CpuKernels
from jaxllm.kernels.interface import AttentionParams, Heads, Kernels, Placement, Pool
from jaxllm.kernels.matrix import PLAIN_KINDS
from jaxllm.kernels.quantized import FORMATS, Quantized, Tensor
from jaxllm.kernels.xla.attention import write

Results = Iterator[Float[Array, "tokens ..."]]

_WEIGHT_TYPES = {kind: jnp.dtype(name) for name, kind in PLAIN_KINDS.items()}
_DISTINCT_ROWS = 1531  # of random weights, which then repeat: a prime, so that no two panels agree
_HISTORY = 2200  # tokens before the largest step of attention
_SEQUENCES = 64


class Trial(NamedTuple):
    """`run(kernels, sizes, *settings)` yields a result for each step, the largest first.

    Its inputs must be made on the host, so that a reference on another device gets the same bits.
    """

    kernel: str
    run: Callable[..., Results]
    sizes: tuple[int, ...]
    settings: tuple = ()


@functools.cache
def fault(trial: Trial, kernels: Kernels, reference: Kernels, tolerance: float) -> str | None:
    """What is wrong with a kernel, if anything."""
    arguments = sorted(set(trial.sizes), reverse=True), *trial.settings
    try:
        whole, *parts = map(np.asarray, trial.run(kernels, *arguments))
    except Exception as error:  # each compiler has errors of its own
        cause = str(error).strip().partition("\n")[0][:200]
        return f"does not compile or run here ({type(error).__name__}: {cause})"
    device = jax.local_devices(backend="cpu")[0] if isinstance(reference, CpuKernels) else None
    with jax.default_device(device):
        expected = np.asarray(next(trial.run(reference, *arguments)))
    share = np.abs(whole - expected).max() / np.abs(expected).max()
    if not share <= tolerance:
        return f"differs from {reference.name} by {share:.2g} of the largest result"
    if any((part != whole[-len(part) :]).any() for part in parts):
        return "gives other bits at another batch size"
    return None


def linear(kernels: Kernels, sizes: Sequence[int], kind: str, outputs: int, inputs: int) -> Results:
    x, matrix = normal(sizes[0], inputs), kernels.pack(random_weights(kind, outputs, inputs))
    for tokens in sizes:
        yield jax.jit(kernels.linear)(x[-tokens:], matrix, np.array([0, tokens], np.int32))


def norm(kernels: Kernels, sizes: Sequence[int], size: int) -> Results:
    def both(x: Array, weight: Array, bias: Array, count: Array) -> Array:
        return jnp.stack([kernels.norm(x, weight, b, 1e-5, count) for b in (None, bias)], 1)

    x = normal(sizes[0], size) + 1
    for tokens in sizes:
        yield jax.jit(both)(x[-tokens:], *normal(2, size, seed=1), np.int32(tokens))


def attention(kernels: Kernels, sizes: Sequence[int], heads: Heads, cache: str) -> Results:
    """The end of one long row, as a chunk of a prompt and as a batch of decoding sequences.

    The row's first half lies in runs and has plain positions. In the rest, the cells are scattered
    and the positions repeat. Each step is taken plainly, with a window, a cap and partial rope, and
    then with sinks too, only reading the pools.
    """
    kv_heads, head_dim, widths = heads.kv_heads, heads.head_dim, (heads.head_dim, heads.value_dim)
    length = _HISTORY + sizes[0]
    columns = np.arange(length, dtype=np.int32)
    cells, pos = columns.copy(), np.minimum(columns, (3 * columns + length // 2) // 4)
    np.random.default_rng(0).shuffle(cells[length // 2 :])
    q = normal(sizes[0], heads.heads, head_dim)
    k, v = (normal(sizes[0], kv_heads, width, seed=1 + i) for i, width in enumerate(widths))
    angles = [normal(length, head_dim // part, seed=3) for part in (2, 4)]
    ropes = [np.concatenate([np.cos(x), np.sin(x)], 1) for x in angles]

    @jax.jit
    def attend(
        ropes: list[Array], q: Array, k: Array, v: Array, old: list[Pool], at: Placement
    ) -> tuple[Array, list[Pool]]:
        results = []
        for rope, window, cap in zip(ropes, (None, 300), (None, 5.0), strict=True):
            params = AttentionParams(rope, head_dim**-0.5, window, cap)
            out, *pools = kernels.attention(q, k, v, old[0], old[1], at, params)
            results.append(out)
        params = params._replace(sinks=jnp.asarray(normal(heads.heads) + 5))
        results.append(kernels.attention(q, k[:0], v[:0], pools[0], pools[1], at, params)[0])
        return jnp.stack(results, 1), pools

    def step(seq: np.ndarray, own: np.ndarray, pools: list[Pool]) -> tuple[Array, list[Pool]]:
        """The last tokens, in the sequences `seq`, which share all but their `own` cells."""
        rows, new = np.tile(cells, (_SEQUENCES, 1)), slice(-len(seq), None)
        rows[seq, columns[new]] = own[new]
        at = rows, np.tile(pos, (_SEQUENCES, 1)), seq, columns[new], np.int32(len(seq))
        return attend(ropes, q[new], k[new], v[new], pools, Placement(*at))  # type: ignore[arg-type]

    def pool(width: int, seed: int) -> Pool:
        shape = length + sizes[0], *kernels.cell_shape(kv_heads, stored_size(width, cache))
        history = _storable(_HISTORY, kv_heads, width, seed=seed)
        return jax.jit(write)(np.zeros(shape, DTYPES[cache]), cells[:_HISTORY], history)

    pools = list(map(pool, widths, (4, 5)))
    whole, pools = step(np.zeros(sizes[0], np.int32), cells, pools)
    yield whole
    spare = length + columns[: sizes[0]]
    for tokens in sizes[1:]:
        yield step(np.zeros(tokens, np.int32), spare, pools)[0]
    for tokens in sizes:
        if 1 < tokens <= _SEQUENCES:
            yield step(columns[:tokens], spare, pools)[0]


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_weights(kind: str, *shape: int) -> Tensor:
    *outputs, inputs = shape
    random, rows = np.random.default_rng(1), min(math.prod(outputs), _DISTINCT_ROWS)

    def plane(width: int, dtype: np.dtype, scale: float) -> np.ndarray:
        size = rows, width
        codes = jnp.issubdtype(dtype, jnp.integer)
        some = random.integers(0, 2**32, size) if codes else random.standard_normal(size) * scale
        return np.resize(some.astype(dtype), (*outputs, width))

    if kind in _WEIGHT_TYPES:
        return plane(inputs, _WEIGHT_TYPES[kind], 1.0)
    form = FORMATS[kind]
    planes = {name: plane(*x, 0.5**form.bits) for name, x in form.planes(inputs).items()}
    if form.factor == "e8m0":
        planes["d"] = 120 + planes["d"] % 8
    if form.factor == "divisor":
        planes["d"] += 1
    return Quantized(kind, planes)


def _storable(*shape: int, seed: int) -> np.ndarray:
    """Numbers that every type of cache holds exactly, however a device rounds its divisions."""
    codes = np.random.default_rng(seed).integers(-127, 128, shape)
    codes[..., ::32] = np.where(codes[..., ::32] < 0, -127, 127)  # which fixes q8_0's scales
    return codes.astype(np.float32) / 64
