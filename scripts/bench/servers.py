"""Starts a server on loopback, for the length of a benchmark or a check."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import httpx
import psutil

JAXLLM_SERVE = (sys.executable, "-m", "jaxllm", "serve")


@contextlib.contextmanager
def serving(*command: Any) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """The command must take `--port` and answer `/health`, as jaxllm's and llama.cpp's do."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    limits = httpx.Limits(max_keepalive_connections=0)  # a server may drop one as it is reused
    client = httpx.Client(base_url=url, timeout=600, limits=limits, trust_env=False)

    def is_ready() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return client.get("/health").is_success
        return False

    with subprocess.Popen([*map(str, command), "--port", str(port)], stdout=2) as process, client:
        try:
            while not is_ready():
                if process.poll() is not None:
                    raise click.ClickException("the server did not start")
                time.sleep(0.5)
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()
