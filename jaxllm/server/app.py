"""The table of routes."""

from importlib import resources

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from jaxllm.server import state
from jaxllm.server.guard import Guard, refusal_response
from jaxllm.server.metrics import Metrics
from jaxllm.server.protocols import anthropic, chat, completions, embeddings, native, responses
from jaxllm.server.refusal import Refusal
from jaxllm.server.replies import Handler, endpoint, lookup
from jaxllm.server.settings import ServerSettings

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}


def make_app(settings: ServerSettings, metrics: Metrics) -> Starlette:
    """Until `app.state.service` is set, all but the page is answered with 503.

    Every route under /v1 is also served without it, for clients whose base URL lacks it.
    """
    gets = {
        "/v1/health": state.health,
        "/v1/models": state.models,
        "/v1/models/{name:path}": state.models,
        "/lora-adapters": state.lora_adapters,
        "/props": state.props,
        "/slots": state.slots,
        "/cells": state.cells,
        "/metrics": state.metrics,
        **_page(),
    }
    posts = {
        "/v1/chat/completions": endpoint(chat.ChatAnswer),
        "/v1/responses": endpoint(responses.ResponseAnswer),
        "/v1/responses/input_tokens": lookup(responses.count_tokens),
        "/v1/messages": endpoint(anthropic.MessageAnswer),
        "/v1/messages/count_tokens": lookup(anthropic.count_tokens),
        "/v1/completions": endpoint(completions.TextAnswer),
        "/v1/embeddings": endpoint(embeddings.EmbeddingAnswer),
        "/completion": endpoint(native.NativeAnswer),
        "/apply-template": lookup(chat.apply_template),
        "/tokenize": lookup(native.tokenize),
        "/detokenize": lookup(native.detokenize),
        "/slots/{id}": state.slot_action,
    }
    middleware = [Middleware(Guard, settings, metrics)]
    if settings.origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=settings.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
        middleware.insert(0, cors)
    app = Starlette(
        routes=[
            Route(spelling, handler, methods=[method])
            for method, handlers in (("GET", gets), ("POST", posts))
            for path, handler in handlers.items()
            for spelling in dict.fromkeys([path, path.removeprefix("/v1")])
        ],
        middleware=middleware,
        exception_handlers=dict.fromkeys((Refusal, HTTPException), _explain),
    )
    app.state.service, app.state.metrics = None, metrics
    return app


def _page() -> dict[str, Handler]:
    def sender(content: bytes, media_type: str) -> Handler:
        async def send(request: Request) -> Response:
            return Response(content, media_type=media_type)

        return send

    return {
        "/" if file.name == "index.html" else f"/page/{file.name}": sender(file.read_bytes(), kind)
        for file in resources.files(__package__).joinpath("page").iterdir()
        if (kind := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }


async def _explain(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"there is no route {request.method} {path:.80}"
        error = Refusal(message, status=error.status_code)
    assert isinstance(error, Refusal)
    return refusal_response(error, path)
