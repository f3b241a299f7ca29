"""Running one command on several hosts at once."""

import logging
import os
import re
import sys

import click

from jaxllm.cli import flags

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def join(
    command: str | None, coordinator: str | None, hosts: int | None, host_index: int | None
) -> None:
    """Waits for all the hosts. From then on only the first prints anything but its errors."""
    settings = _settings(coordinator, hosts, host_index)
    if command not in (*flags.LIST_COMMANDS, "bench"):
        raise click.UsageError(
            f"{command} runs on one host; on several, use {', '.join(flags.LIST_COMMANDS)} or bench"
        )
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(**settings)
    except (ValueError, RuntimeError) as error:
        raise click.ClickException(f"the hosts could not meet: {error}") from None
    # Collectives greet each other on descriptor 1, so the first host's text moves to another.
    sys.stdout.flush()
    text = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if jax.process_index():
        logging.getLogger("jaxllm").setLevel(logging.ERROR)
    else:
        sys.stdout = os.fdopen(text, "w", encoding="utf-8", errors="replace")


def leave_at_once(status: int) -> None:
    """After a failure, since a host that exits in the usual way first waits for all the others."""
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        sys.stderr.flush()
        os._exit(status)


def _settings(coordinator: str | None, hosts: int | None, host_index: int | None) -> dict:
    if coordinator == "auto" and hosts is None and host_index is None:
        return {}
    if coordinator in (None, "auto") or hosts is None or host_index is None:
        raise click.UsageError(
            "give --coordinator HOST:PORT with --hosts and --host-index, or just --coordinator auto"
        )
    address = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d{1,5})", str(coordinator), re.ASCII)
    if not address or not 0 < int(address[2]) < 1 << 16:
        raise click.UsageError(f"a coordinator looks like 10.0.0.2:8476, not {coordinator!r}")
    if host_index >= hosts:
        raise click.UsageError(f"--host-index must be from 0 to {hosts - 1}, not {host_index}")
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if address[1] in _LOOPBACK else None,
        "num_processes": hosts,
        "process_id": host_index,
        "cluster_detection_method": "deactivate",
    }
