"""From a model's name to an `LLM`."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from jaxllm import kernels
from jaxllm.api import LLM
from jaxllm.checkpoints import Checkpoint, PathLike, from_memory, open_checkpoint, with_adapter
from jaxllm.checkpoints.checkpoint import BANNED
from jaxllm.checkpoints.named_adapters import open_adapters
from jaxllm.checkpoints.placing import kernels_for, place, unshared
from jaxllm.engine.capacity import MAX_CONTEXT, Capacity, available_memory
from jaxllm.engine.core import Core
from jaxllm.engine.drafts import Drafter
from jaxllm.engine.drafts.model import ModelDrafter
from jaxllm.engine.drafts.mtp import MtpDrafter
from jaxllm.engine.drafts.ngram import NgramDrafter
from jaxllm.engine.engine import Engine
from jaxllm.engine.inputs import InputProcessor
from jaxllm.engine.parallel.devices import arrange, on_this_host
from jaxllm.engine.parallel.replicas import Replicas
from jaxllm.engine.runner.programs import preload
from jaxllm.engine.scheduler.lookahead import DraftLimits
from jaxllm.engine.scheduler.window import Window
from jaxllm.engine.weights import Weights
from jaxllm.errors import InputError, argument
from jaxllm.files.compilation_cache import use_compilation_cache
from jaxllm.files.prompt_cache import Identity
from jaxllm.kernels.cpu import library
from jaxllm.kv.cache import checked_cache_type
from jaxllm.models import adapters, mtp, sharding
from jaxllm.models.model import Model
from jaxllm.options import LLAMA_CPP_DEFAULTS, number
from jaxllm.text.tokenizer import Tokenizer

log = logging.getLogger("jaxllm")


def load(
    model: PathLike | Checkpoint | Any,
    *,
    tensors: Mapping[str, Any] | None = None,
    context: int | None = None,
    backend: str | kernels.Kernels = "auto",
    arithmetic: str | None = None,
    inexact: bool = False,
    cache_type: str | None = None,
    quantize: str | None = None,
    lora: PathLike | Mapping[str, PathLike] | None = None,
    slots: int = 8,
    cells: int | None = None,
    snapshot_memory: int | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    tensor_parallel: int = 1,
    data_parallel: int = 1,
    draft: PathLike | Checkpoint | None = None,
    draft_ngram: bool = False,
    draft_mtp: bool = False,
    draft_min: int = 0,
    draft_max: int = 16,
    tokenizer: PathLike | Tokenizer | None = None,
    params: PathLike | None = None,
    chat_template: str | None = None,
    progress: bool = True,
) -> LLM:
    """Loads a model from a hub name, a folder or a file, or from a config and its `tensors`.

    `context` is each sequence's limit: by default the model's, up to 32,768 (8,192 in the older
    families); 0 is the model's own. `snapshot_memory` is the MB for snapshots of recurrent state.
    `slots` sequences run at once, in a pool of `cells`, with `batch_size` tokens a step at most.
    The model is split over `tensor_parallel` devices, and `data_parallel` such copies share a list
    of prompts. None of those six, nor `threads`, nor a draft, changes a bit of any result.
    `lora` is one adapter for all requests, or a dict of them by name, for each to choose from.
    """
    if jax.config.values["jax_enable_x64"]:
        raise InputError("jaxllm needs JAX's 32-bit types: turn jax_enable_x64 off")
    use_compilation_cache()
    chosen = backend
    if not isinstance(chosen, kernels.Kernels):
        chosen = kernels.choose(chosen, inexact, arithmetic)
    cache_type = cache_type and checked_cache_type(cache_type)
    if context is not None:
        context = number("context", context, 0, MAX_CONTEXT)
    draft_max = number("draft_max", draft_max, 1, 63)
    draft_min = number("draft_min", draft_min, 0, draft_max)
    if sum(map(bool, (draft is not None, draft_ngram, draft_mtp))) > 1:
        ngram, own_head = argument("draft_ngram"), argument("draft_mtp")
        raise InputError(f"choose either a draft model, or {ngram}, or {own_head}")
    if threads is not None:
        threads = number("threads", threads, 1, 1024)
        if isinstance(chosen, kernels.CpuKernels):
            library.set_threads(threads)
    replicas = arrange(tensor_parallel, data_parallel)
    devices: list[Any] = next(filter(on_this_host, replicas), [])

    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "model"
    preload(name, chosen, context, cache_type, quantize, slots, cells, draft_ngram, draft_mtp)
    checkpoint, longest = model, MAX_CONTEXT if context == 0 else context
    if tensors is not None:
        if params is not None:
            raise InputError("params names a Meta checkpoint's settings; weights go in tensors=")
        checkpoint = from_memory(model, tensors, tokenizer, context=longest, quantize=quantize)
    elif not isinstance(checkpoint, Checkpoint):
        checkpoint = open_checkpoint(
            checkpoint,
            context=longest,
            tokenizer=tokenizer,
            params=params,
            quantize=quantize,
            progress=progress,
        )
    named = {}
    if isinstance(lora, Mapping):
        named = open_adapters(checkpoint, lora, bool(tokenizer), progress)
    elif lora is not None:
        checkpoint = with_adapter(
            checkpoint, lora, keep_tokenizer=bool(tokenizer), progress=progress
        )
    config, adapter = checkpoint.config, checkpoint.adapter
    cache_type = cache_type or config.default_cache_type or chosen.cache_type
    sharding.require_division(config, len(devices) or 1)
    capacity = Capacity.choose(config, context, slots, cells, batch_size)
    small = None if draft is None else _open_draft(draft, checkpoint, capacity.context, progress)
    head = checkpoint.mtp() if draft_mtp else None
    own = kernels_for(
        checkpoint, chosen, devices, cache_type, [adapter] if adapter else named.values(), head
    )
    both = [(checkpoint, own)]
    both += [(small, kernels_for(small, chosen, devices, cache_type))] if small else []
    weights = sum(int(each.nbytes * sharding.share_of_weights(each.config, k)) for each, k in both)
    weights += sum(each.nbytes for each in named.values())
    if head:
        both.append((head, own))
        weights += int(head.nbytes * unshared(head) * sharding.share_of_weights(config, own))
    capacity = capacity.with_snapshots([each.config for each, _ in both], snapshot_memory)
    widest = max(filter(None, config.cell_windows), default=0)
    window = Window(widest, own.key_block) if widest else None
    on_cpu = jax.default_backend() == "cpu"

    def cache_bytes(capacity: Capacity) -> int:
        # The window pool may grow, and an accelerator must not run out of memory in mid-run.
        window_cells = capacity.window_cells(config, window)[0 if on_cpu else -1]
        sizes = zip(both, (window_cells, 0), strict=False)  # a draft keeps every cell
        hidden = 4 * capacity.cells * config.hidden_size if head else 0  # its own, and the model's
        return hidden + sum(capacity.cache_bytes(x.config, k, cache_type, n) for (x, k), n in sizes)

    if cells is None and not on_cpu:
        free = available_memory(replicas) - weights
        capacity = capacity.filling(free, config.vocab_size, cache_bytes)
    capacity.require_memory(config, weights, cache_bytes(capacity), replicas)
    if capacity.context > config.trained_context:
        log.warning(
            f"the model was trained on {config.trained_context} tokens, not {capacity.context}"
        )

    target, hashed = place(*both[0], capacity.context, progress)
    target = target.replace(cache_type=cache_type)
    target = adapters.attach(target, adapter) if adapter else target
    digest = hashed.result(progress)
    guide = place(*both[1], capacity.context, progress)[0] if small else None
    if head:  # It keeps none of the model's matrices, which an update may replace.
        guide = mtp.build(target, head.config, head.read).replace(embedding=None, head=None)
    backend_used = target.kernels.name, target.kernels.revision + hashed.revision
    text = checkpoint.tokenizer
    identity = Identity(digest, text.identity, cache_type, *backend_used, text.former_identity)
    template = chat_template or text.chat_template
    _, layout = sharding.cell_layouts(target, cache_type)
    inputs = InputProcessor(
        name, config, text, template, identity, capacity.context, layout, window, named
    )
    drafts = DraftLimits(
        draft_min, draft_max, sum(x.nbytes for x, _ in both[1:]) / checkpoint.nbytes
    )

    def allocate(target: Model, guide: Model | None = None) -> Core:
        drafter: Drafter | None = NgramDrafter() if draft_ngram else None
        if guide and draft_mtp:
            drafter = MtpDrafter(mtp.beside(guide, target), target, capacity, cache_type)
        elif guide:
            drafter = ModelDrafter(guide, target, capacity, cache_type)
        return Core.allocate(target, inputs, capacity, drafter, drafts)

    engine = _engine(inputs, Weights(target, checkpoint, digest), allocate, guide, replicas)
    llm = LLM(engine, _recommended(checkpoint), progress)
    given: dict[str, Any] = {"quantize": quantize, "lora": lora, "tokenizer": tokenizer}
    given |= {"params": params, "chat_template": chat_template, "inexact": inexact or None}
    given |= {"backend": backend, "arithmetic": arithmetic}
    storable = str, os.PathLike, Mapping, bool
    llm.loaded_with = {key: x for key, x in given.items() if isinstance(x, storable)}
    return llm


def _recommended(checkpoint: Checkpoint) -> dict[str, Any]:
    """As options of `generate`."""
    options = dict(checkpoint.recommended)
    bans = [[x, False] for x in options.pop(BANNED, ()) if x < checkpoint.config.vocab_size]
    return dict(options or LLAMA_CPP_DEFAULTS) | ({"logit_bias": bans} if bans else {})


def _engine(
    inputs: InputProcessor,
    weights: Weights,
    allocate: Callable[[Model, Model | None], Core],
    guide: Model | None,
    replicas: list[list[Any]],
) -> Engine:
    """The models are on this host's first replica already. Its others get copies."""

    def in_place(model: Model) -> Core:
        return allocate(model, guide)

    def copied(devices: list[Any], model: Model) -> Core:
        return allocate(
            sharding.copy_to(model, devices), guide and sharding.copy_to(guide, devices)
        )

    if not replicas:
        return Engine(inputs, weights, in_place)
    first, *others = (index for index, devices in enumerate(replicas) if on_this_host(devices))
    allocators: dict[int, Any] = {n: partial(copied, replicas[n]) for n in others}
    return Replicas(inputs, weights, {first: in_place} | allocators, len(replicas))


def _open_draft(
    source: PathLike | Checkpoint, target: Checkpoint, context: int, progress: bool
) -> Checkpoint:
    draft = source
    if not isinstance(draft, Checkpoint):
        draft = open_checkpoint(draft, context=context, progress=progress)
    if not draft.tokenizer.same_vocabulary(target.tokenizer):
        raise InputError("the draft model has another vocabulary than the model")
    return draft
