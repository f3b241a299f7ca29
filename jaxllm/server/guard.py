"""Who may ask: the checks that come before any route, and the headers of every reply."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxllm.server.metrics import Metrics
from jaxllm.server.refusal import Refusal
from jaxllm.server.replies import json_response
from jaxllm.server.settings import ServerSettings

_OPEN_ROUTES = ("/health", "/v1/health", "/models", "/v1/models")
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Guard:
    def __init__(self, app: ASGIApp, settings: ServerSettings, metrics: Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics
        self._names = {name.lower() for name in ("localhost", settings.host, *settings.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], *_HEADERS]
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        try:
            self._check(scope)
        except Refusal as refusal:
            app = refusal_response(refusal, scope["path"])
        try:
            await app(scope, receive, send_with_headers)
        except Exception:
            # Starlette would answer from outside this guard, and so without its headers.
            if not started:
                failure = Refusal("the server failed; its log has the cause", status=500)
                await refusal_response(failure, scope["path"])(scope, receive, send_with_headers)
            raise

    def _check(self, scope: Scope) -> None:
        headers, settings, path = Headers(scope=scope), self._settings, scope["path"]
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # Another site can point its own name at this machine, and is then of the same origin.
        # It cannot know a key, though.
        if not settings.api_key and not self._is_own(host):
            raise Refusal(f"the host name {host!r:.80} needs --allow-host", status=403)
        # A browser sends a form or a plain POST to any site without asking, but says whence.
        allowed = {f"http://{host}", f"https://{host}", *settings.origins}
        if origin is not None and origin.lower() not in allowed and "*" not in allowed:
            raise Refusal(f"the origin {origin!r:.80} needs --allow-origin", status=403)
        if path == "/" or path.startswith("/page/"):
            return
        if settings.api_key and path not in _OPEN_ROUTES:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            right = settings.api_key.encode()
            if not any(hmac.compare_digest(key.strip().encode(), right) for key in keys):
                hint = "send the API key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                raise Refusal(hint, status=401)
        if scope["app"].state.service is None:
            raise Refusal("the model is loading", status=503)

    def _is_own(self, host: str) -> bool:
        """An address cannot be pointed elsewhere, so any will do."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


def refusal_response(refusal: Refusal, path: str) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(refusal.status)
    return json_response(refusal.to_json(path), refusal.status, headers)
