"""The routes that show the server's state, and those that save, restore and erase a slot."""

import asyncio
import re
import time
from dataclasses import replace
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from jaxllm._version import __version__
from jaxllm.engine import saving
from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.files import prompt_cache
from jaxllm.options import Options, merge, variant_settings
from jaxllm.server.adapters import unknown_model
from jaxllm.server.fields import REQUIRED, Fields, read_body
from jaxllm.server.refusal import Refusal, blaming
from jaxllm.server.replies import Json, finish, json_response
from jaxllm.server.service import Service

_FILE_NAME = r"\w[\w. -]{0,99}"


async def health(request: HttpRequest) -> Response:
    return json_response({"status": "ok"})


async def models(request: HttpRequest) -> Response:
    service: Service = request.app.state.service
    model = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "jaxllm",
    }
    listed = {service.name: model}
    listed |= {x: model | {"id": x, "parent": service.name} for x in service.llm.adapters}
    if "name" not in request.path_params:
        return json_response({"object": "list", "data": list(listed.values())})
    if request.path_params["name"] not in listed:
        raise unknown_model(service.name, service.llm.adapters)
    return json_response(listed[request.path_params["name"]])


async def lora_adapters(request: HttpRequest) -> Response:
    """As llama.cpp lists them, but with each one's name in place of its path."""
    service: Service = request.app.state.service
    usual, names = service.settings.defaults.get("lora"), enumerate(service.llm.adapters)
    return json_response([{"id": n, "path": x, "scale": float(x == usual)} for n, x in names])


async def props(request: HttpRequest) -> Response:
    service: Service = request.app.state.service
    llm, defaults = service.llm, merge(service.llm.recommended, service.settings.defaults)
    params = Options.parse(defaults).sampler_settings() | {
        "seed": defaults.get("seed", -1),
        "n_predict": defaults.get("max_tokens", -1),
        "n_keep": defaults.get("keep", 0),
        "context_shift": defaults.get("context_shift", False),
    }
    return json_response(
        {
            "default_generation_settings": {"n_ctx": llm.context, "params": params},
            "total_slots": len(service.worker.slots),
            "model_alias": service.name,
            "model_path": service.inputs.name,
            "chat_template": service.inputs.chat_template or "",
            "bos_token": llm.tokenizer.special_tokens.get("bos_token", ""),
            "eos_token": llm.tokenizer.special_tokens.get("eos_token", ""),
            "build_info": f"jaxllm {__version__}",
            "system_fingerprint": service.fingerprint(),
        }
    )


async def metrics(request: HttpRequest) -> Response:
    state = request.app.state
    state.metrics.observe(await state.service.worker.stats())
    return Response(state.metrics.text(), media_type=CONTENT_TYPE_LATEST)


async def slots(request: HttpRequest) -> Response:
    return json_response(await request.app.state.service.worker.describe_slots())


async def cells(request: HttpRequest) -> Response:
    return json_response(await request.app.state.service.worker.cell_map())


async def slot_action(request: HttpRequest) -> Response:
    service: Service = request.app.state.service
    worker, body = service.worker, await read_body(request)
    action = Fields(dict(request.query_params)).one_of("action", ("save", "restore", "erase"))
    if request.path_params["id"] not in map(str, range(len(worker.slots))):
        raise Refusal(f"id_slot must be from 0 to {len(worker.slots) - 1}", "id_slot")
    slot = int(request.path_params["id"])
    owner = worker.slots[slot]
    path = None if action == "erase" else _slot_file(service, Fields.parse(body))

    with worker.place():
        while await owner.call(owner.slots.is_busy, slot):
            if await request.is_disconnected():
                raise Refusal("the client has gone", status=499)
            await asyncio.sleep(0.05)
    if path is None:
        erased = await owner.call(owner.slots.erase, slot)
        return json_response({"id_slot": slot, "n_erased": erased})
    started = time.perf_counter()
    try:
        with blaming("filename"):
            counts = await (_save if action == "save" else _restore)(request, slot, path)
    except Refusal as refusal:  # The folder is none of the client's business.
        message = str(refusal).replace(str(path), path.name)
        raise Refusal(message, refusal.field, refusal.status) from None
    timings = {f"{action}_ms": round(1000 * (time.perf_counter() - started), 3)}
    return json_response({"id_slot": slot, "filename": path.name, **counts, "timings": timings})


async def _save(request: HttpRequest, slot: int, path: Path) -> Json:
    service: Service = request.app.state.service
    owner = service.worker.slots[slot]
    tokens, variant = await owner.call(owner.slots.text, slot)
    if not tokens:
        raise Refusal(f"slot {slot} is empty", "id_slot")
    # Its cells are usually still cached. If not, evaluating the text gives the same bits.
    prefill = service.inputs.prefill(tokens[: service.llm.context], **variant)
    state = owner.engine.save(await _run(request, replace(prefill, save_end=True), slot))
    assert state is not None
    await asyncio.to_thread(prompt_cache.write, path, state)
    return {"n_saved": len(state.tokens), "n_written": path.stat().st_size}


async def _restore(request: HttpRequest, slot: int, path: Path) -> Json:
    service: Service = request.app.state.service
    with service.worker.place():
        state = await asyncio.to_thread(saving.read, service.inputs, path)
    tokens = state.tokens[: min(state.evaluated, service.llm.context)]
    prefill = service.inputs.prefill(tokens, **variant_settings(state.settings))
    await _run(request, service.llm.engine.restore(prefill, state), slot)
    return {"n_restored": len(prefill.tokens), "n_read": path.stat().st_size}


async def _run(request: HttpRequest, prefill: Request, slot: int) -> Output:
    worker = request.app.state.service.worker
    job = worker.submit([prefill], slot=slot)
    await finish(worker, job, request.receive)
    return job.outputs[0]


def _slot_file(service: Service, body: Fields) -> Path:
    if (folder := service.settings.slot_folder) is None:
        raise Refusal("start the server with --slot-save-path to keep slots in files", status=501)
    name = body.get("filename", str, REQUIRED)
    if not re.fullmatch(_FILE_NAME, name, re.ASCII):
        body.refuse("filename", "must be a bare name of up to 100 letters, digits, '_', '.' or '-'")
    if (folder / name).is_symlink():
        body.refuse("filename", "names a link, which could lead out of the folder")
    return folder / name
