"""Sending a job's results, whole or as events, for as long as the client is there."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxllm.engine.output import Output
from jaxllm.engine.request import Request
from jaxllm.server.fields import Fields, read_body
from jaxllm.server.refusal import Refusal, from_failure
from jaxllm.server.service import Service
from jaxllm.server.worker import Job, Update, Worker

Json = dict[str, Any]
Handler = Callable[[HttpRequest], Awaitable[Response]]
_MOST_UPDATES = 32  # in one write
_PING_SECONDS = 2  # Some clients give up after five seconds of silence.
_LARGE_BODY = 1 << 17  # bytes
# Tokenizing takes far more memory than its text, and each thread's allocator keeps what it took.
_ONE_AT_A_TIME = ThreadPoolExecutor(1, "large-body")


class Answer:
    """A route's reading of one request, and the shapes of its reply. Made off the event loop."""

    requests: list[Request]
    outputs: list[Output]  # once they have been submitted
    last_event = b""
    named_events = False  # whether each has an `event:` line with its type
    long_events = False  # whether one may take so long to make that others should not wait

    def __init__(self, service: Service, body: Fields) -> None:
        self.service = service
        self.stream = body.get("stream", bool, False)
        self.slot = body.whole("id_slot", -1, len(service.worker.slots) - 1, -1)

    def provenance(self) -> Json:
        """What a client needs, beside its request, to get the same reply again."""
        service, first = self.service, self.requests[0]
        return {
            "model": first.options.lora or service.name,
            "system_fingerprint": service.fingerprint(first.variant),
            "seed": first.options.seed,
        }

    def whole(self, slots: dict[int, int]) -> Any:
        """The reply without streaming, given the slot that each choice ran in."""
        raise NotImplementedError

    def events(self, update: Update) -> Iterator[Json]:
        raise NotImplementedError

    def closing_events(self) -> Iterator[Json]:
        return iter(())

    def failure_events(self, error: Json) -> Iterator[Json]:
        """Ends a stream that has begun, given the body that the error would otherwise have."""
        yield error

    def framed(self, events: Iterator[Json]) -> bytes:
        return b"".join(
            (f"event: {event['type']}\n".encode() if self.named_events else b"")
            + b"data: %s\n\n" % _encoded(event)
            for event in events
        )


def endpoint(kind: type[Answer]) -> Handler:
    async def handle(request: HttpRequest) -> Response:
        service: Service = request.app.state.service
        body = await read_body(request)
        with service.worker.place():
            answer = await asyncio.to_thread(service.read, request.scope["path"], body, kind)
        job = service.worker.submit(answer.requests, answer.stream, answer.slot)
        answer.outputs = job.outputs
        if answer.stream:
            return _Events(answer, job)
        slots = await finish(service.worker, job, request.receive)
        return await asyncio.to_thread(lambda: json_response(answer.whole(slots)))

    return handle


def lookup(function: Callable[[Service, Fields], Json]) -> Handler:
    """A route that needs no step of the engine, and so takes a text of any length."""

    async def handle(request: HttpRequest) -> Response:
        service, path = request.app.state.service, request.scope["path"]
        body = await read_body(request)
        return await asyncio.get_running_loop().run_in_executor(
            _ONE_AT_A_TIME if len(body) > _LARGE_BODY else None,
            lambda: json_response(service.read(path, body, function)),
        )

    return handle


async def finish(worker: Worker, job: Job, receive: Receive) -> dict[int, int]:
    """Waits for the end of a job, and returns the slot that each choice ran in."""
    with _Following(worker, job, receive) as following:
        return {x.choice: x.slot async for updates in following for x in updates}


class _Following:
    """A job's updates, several at a time. The job ends if its client goes."""

    def __init__(self, worker: Worker, job: Job, receive: Receive) -> None:
        self._worker, self._job, self._receive = worker, job, receive

    def __enter__(self) -> "_Following":
        self._watcher = asyncio.ensure_future(self._watch())
        return self

    def __exit__(self, *_: object) -> None:
        self._watcher.cancel()
        self._worker.cancel(self._job)

    def __aiter__(self) -> "_Following":
        return self

    async def __anext__(self) -> list[Update]:
        job, queue = self._job, self._job.updates
        if not job.unfinished and queue.empty():
            raise StopAsyncIteration
        if queue.qsize() > _MOST_UPDATES:  # A reader that catches up takes turns with the others.
            await asyncio.sleep(0)
        updates = [await queue.get()]
        updates += [queue.get_nowait() for _ in range(min(queue.qsize(), _MOST_UPDATES))]
        for output in (job.outputs[x.choice] for x in updates if x.finished):
            if output.error:
                raise from_failure(output.error)
            if output.finish_reason == "cancelled":
                raise Refusal("the client has gone", status=499)
        return updates

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(self._job)


class _Events(Response):
    def __init__(self, answer: Answer, job: Job) -> None:
        self._answer, self._job = answer, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
        silent = True

        async def write(body: bytes, more: bool) -> None:
            nonlocal silent
            silent &= not body
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            """Sends a comment now and then while the job is queued, or its prompt is read."""
            nonlocal silent
            while True:
                silent = True
                await asyncio.sleep(_PING_SECONDS)
                if silent:
                    await write(b": ping\n\n", more=True)

        with _Following(answer.service.worker, self._job, receive) as following:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            pings = asyncio.ensure_future(keep_alive())
            try:
                async for updates in following:
                    events = (event for update in updates for event in answer.events(update))
                    if answer.long_events:
                        await write(await asyncio.to_thread(answer.framed, events), more=True)
                    else:
                        await write(answer.framed(events), more=True)
                ending = answer.framed(answer.closing_events()) + answer.last_event
            except Refusal as refusal:
                ending = answer.framed(answer.failure_events(refusal.to_json(scope["path"])))
            finally:
                pings.cancel()
            await write(ending, more=False)


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(_encoded(content), status, headers, "application/json")


def _encoded(content: Any) -> bytes:
    # Escaped to ASCII: a refusal may quote a lone surrogate, and some readers split at U+2028.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
