import logging
import sys

import jax.monitoring
import pytest

from jaxllm.cli import flags, output


@pytest.mark.parametrize(
    ("terminal", "text", "shown"),
    [(True, "Once\n", True), (True, "Once", False), (False, "Once", True)],
)
def test_compiling_is_not_announced_in_mid_line(monkeypatch, caplog, terminal, text, shown):
    listeners = []
    monkeypatch.setattr(jax.monitoring, "register_event_listener", listeners.append)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    flags._announce_compilation.__wrapped__()
    output.write(text)
    with caplog.at_level(logging.INFO, "jaxllm"):
        listeners[0]("/jax/compilation_cache/cache_misses")
    assert ("compiling" in caplog.text) == shown
