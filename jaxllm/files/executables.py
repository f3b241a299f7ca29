"""Finding a compiled program again without tracing it.

JAX's cache knows an executable by a digest of its StableHLO, which takes longer to make than the
executable takes to load. So a small JSON entry leads from a program's key straight to that digest,
and says how the executable is called. All our use of JAX's internals for this is in this file.
"""

import functools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import compilation_cache
from jax._src.config import trace_context
from jax._src.interpreters.pxla import UnloadedMeshExecutable
from jax.core import ShapedArray
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef, default_registry
from jaxlib.xla_client import DeviceList

from jaxllm.files.disk import cache_folder
from jaxllm.files.preloading import Preloader
from jaxllm.files.program_keys import keys_of, was_patched
from jaxllm.files.store import Store

__all__ = ["fetch_or_compile", "preload", "trace_context"]

_LIMIT = 20e6  # bytes, for some thousands of programs
_LEAF = jax.tree.structure(0)
_latest = threading.local()


def fetch_or_compile(signatures: list[Any], lowers: list[Callable[[], Lowered]]) -> list[Compiled]:
    """Functions of the arguments' leaves. A signature ends with those leaves' tree and types.

    Kept programs load side by side. The others are traced on this thread, under its settings.
    """
    keys = keys_of(signatures)
    with ThreadPoolExecutor() as threads:
        fetched = list(threads.map(lambda key, x: _fetch(key, *x[-2:]), keys, signatures))
    parts = zip(fetched, keys, lowers, strict=True)
    return [found or _compile_and_keep(key, lower()) for found, key, lower in parts]


def preload(label: str) -> None:
    """Starts to load the executables that the last process with this label began with."""
    _preloader.begin(_store(cache_folder()), label)


def _compile_and_keep(key: str | None, lowered: Lowered) -> Compiled:
    _latest.name = None
    compiled: Any = lowered.compile()
    made, constants = compiled._executable._unloaded_executable, compiled._params.const_args
    needs_python = made.host_callbacks or made.unordered_effects or made.ordered_effects
    if key and _latest.name and not (needs_python or made.mut or constants or was_patched.is_set()):
        entry = {
            "name": _latest.name,
            "used": sorted(made.kept_var_idx),
            "outputs": [(x.shape, x.dtype.name, x.weak_type) for x in made.output_avals],
            "tree": _outline(compiled.out_tree),
        }
        _store(cache_folder()).put(key, json.dumps(entry).encode())
        _preloader.note_use(_latest.name)
    leaves: Any = tuple(jax.tree.leaves(compiled.args_info)), {}
    return Compiled(compiled._executable, constants, leaves, compiled.out_tree)


def _fetch(key: str | None, tree: PyTreeDef, types: Sequence[ShapedArray]) -> Compiled | None:
    """The program for arguments of this tree and these types, if it is kept and is sound."""
    if not key or not (data := _store(cache_folder()).get(key)):
        return None
    try:
        return _loaded(json.loads(data), tree, types)
    except Exception:  # JAX's own file is damaged, and each codec has its own error
        return None


def _read(name: str) -> Any:
    read: Any = compilation_cache.get_executable_and_time
    return read(name, None, jax.devices()[0].client, DeviceList(tuple(jax.devices())))[0]


def _loaded(
    entry: dict[str, Any], tree: PyTreeDef, types: Sequence[ShapedArray]
) -> Compiled | None:
    if (executable := _preloader.take(entry["name"])) is None:
        return None
    _preloader.note_use(entry["name"])
    [device] = jax.devices()
    sharding = jax.sharding.SingleDeviceSharding(device)
    inputs = [types[index] for index in entry["used"]]
    outputs = [ShapedArray(tuple(x), jnp.dtype(kind), weak) for x, kind, weak in entry["outputs"]]
    unloaded = UnloadedMeshExecutable(
        xla_executable=executable,
        device_list=DeviceList((device,)),
        backend=device.client,
        input_avals=inputs,
        input_shardings=[sharding] * len(inputs),
        output_avals=outputs,
        output_shardings=[sharding] * len(outputs),
        committed=False,
        name=entry["name"],
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=set(entry["used"]),
        mut=None,
        xla_in_layouts=[None] * len(inputs),
        dispatch_in_layouts=[None] * len(inputs),
        xla_out_layouts=[None] * len(outputs),
        all_args_info=None,
        pgle_profiler=None,
    )
    kinds: list[type] = [tuple, list, dict, type(None), *_classes(tree)]
    classes = {kind.__name__: kind for kind in kinds}
    return Compiled(unloaded.load(), [], (tuple(types), {}), _rebuilt(entry["tree"], classes))


def _outline(tree: PyTreeDef) -> Any:
    """Our programs' results have no static fields but a dict's keys."""
    if (node := tree.node_data()) is None:
        return None
    return node[0].__name__, node[1], [_outline(child) for child in tree.children()]


def _rebuilt(outline: Any, classes: dict[str, type]) -> PyTreeDef:
    """An entry can name only classes that the arguments hold, so it can make nothing run."""
    if outline is None:
        return _LEAF
    name, fields, children = outline
    node = classes[name], fields if name == "dict" or fields is None else tuple(fields)
    rebuilt = [_rebuilt(child, classes) for child in children]
    return PyTreeDef.from_node_data_and_children(default_registry, node, rebuilt)


def _classes(tree: PyTreeDef) -> Iterator[type]:
    if node := tree.node_data():
        yield node[0]
        for child in tree.children():
            yield from _classes(child)


@functools.cache
def _store(folder: Path) -> Store:
    return Store(folder / "programs", _LIMIT)


def _noting(get_name: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(get_name)
    def noted(*arguments: Any, **named: Any) -> str:
        _latest.name = get_name(*arguments, **named)
        return _latest.name

    return noted


_preloader = Preloader(_read)
# JAX tells nobody the name under which it keeps an executable. Nor could we keep a copy instead:
# one that came from its cache loses its machine code when it is serialized again.
compilation_cache.get_cache_key = _noting(compilation_cache.get_cache_key)
