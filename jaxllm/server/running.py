"""A server's life: listen, load, warm up, serve, drain."""

import asyncio
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable

import jax
import uvicorn

from jaxllm.api import LLM
from jaxllm.errors import InputError
from jaxllm.server.app import make_app
from jaxllm.server.metrics import Metrics
from jaxllm.server.service import Service
from jaxllm.server.settings import ServerSettings
from jaxllm.server.warm_up import warm_up
from jaxllm.server.worker import Worker

_LAST_WORDS_SECONDS = 3  # for replies to leave, once a drain has run out of time

log = logging.getLogger("jaxllm")


class Server:
    """The thread that calls `run` drives the engine, and HTTP has a thread of its own."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._socket = _listen(settings.host, settings.port)
        self._metrics = Metrics()
        self._app = make_app(settings, self._metrics)
        self._worker: Worker | None = None
        self._http = uvicorn.Server(
            uvicorn.Config(
                self._app,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients keep an idle connection
                timeout_graceful_shutdown=int(settings.drain_seconds) + _LAST_WORDS_SECONDS,
            )
        )
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        if not settings.api_key and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach this machine can use the server; see --api-key")

    def run(self, load: Callable[[], LLM]) -> None:
        """Returns once `drain` has been called and the last reply has left."""
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._serve_http, args=[loop], name="http", daemon=True)
        thread.start()
        try:
            log.info(f"listening on {self.url}")
            if jax.process_count() > 1:
                raise InputError("a server runs on one host: the others would not see its requests")
            llm = load()
            self._worker = Worker(llm.engine, loop, self._metrics, self._settings.max_queue)
            service = Service(llm, self._worker, self._settings)
            service.check_defaults()
            log.info("warming up; requests get a 503 until the server is ready")
            for each in self._worker.threads:
                warm_up(each.engine, stopping=lambda: self._http.should_exit)
            if not self._http.should_exit:
                self._app.state.service = service
                log.info(f"ready on {self.url}")
                self._worker.run()
        finally:
            self._http.should_exit = True
            thread.join()

    def drain(self) -> None:
        """Stops listening, and lets the requests in hand finish. A signal handler may call it."""
        self._http.should_exit = True
        if self._worker:
            self._worker.end_by(time.monotonic() + self._settings.drain_seconds)

    def _serve_http(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._http.serve([self._socket]))
        finally:
            self._http.should_exit = True
            if self._worker:
                self._worker.stop()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such address"
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None
    # Connections inherit this. Without it, each token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
