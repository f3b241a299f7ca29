"""Starting, warming up, failing and stopping."""

import itertools
import logging
import signal
import socket
import threading
from contextlib import ExitStack

import httpx
import jax
import pytest
from click.testing import CliRunner

import jaxllm.cli
from jaxllm.cli import serve
from jaxllm.engine.runner import programs
from jaxllm.engine.runner.runner import Runner
from jaxllm.server import running
from jaxllm.server.service import Service
from jaxllm.server.settings import ServerSettings
from tests.server.conftest import (
    CONTEXT,
    ENDLESS,
    HELLO,
    SHAPE,
    SLOTS,
    eventually,
    server_process,
    server_thread,
)
from tests.support import random_tokens


def test_sigterm_lets_requests_finish(tiny, tmp_path, llm):
    def refuses_connections():
        try:
            socket.create_connection((server.base_url.host, server.base_url.port)).close()
        except ConnectionError:
            return True
        return False

    request = {"prompt": "a", "seed": 1, "max_tokens": 20}
    with server_process(tiny(), tmp_path / "log", "--temp", 0.5) as server, ExitStack() as stack:
        with server.events("/completion", **ENDLESS, n=SLOTS) as endless:  # takes every slot
            next(endless)
            waiting = stack.enter_context(server.events("/v1/completions", **request))
            server.process.send_signal(signal.SIGTERM)
            eventually(refuses_connections)
            assert not any("error" in event for event in itertools.islice(endless, 100))
        *events, done = waiting
        assert server.process.wait(120) == 0
    text = "".join(event["choices"][0]["text"] for event in events)
    assert (text, done) == (llm.generate([request], temperature=0.5)[0].text, "[DONE]")


def test_the_operators_limit_on_tokens_holds(llm):
    with server_thread(lambda: llm, defaults={"max_tokens": 5, "ignore_eos": True}) as server:
        for asked, made in (None, 5), (-1, 5), (9, 5), (2, 2):
            assert (
                server.ask("/completion", prompt="a", n_predict=asked)["tokens_predicted"] == made
            )


def test_a_drain_that_runs_out_of_time_says_so(llm):
    with (
        server_thread(lambda: llm, drain_seconds=0) as server,
        server.events("/completion", **ENDLESS) as events,
    ):
        next(events)
        server.server.drain()
        assert list(events)[-1]["error"]["type"] == "unavailable_error"


def test_health_is_ok_only_after_the_warm_up(llm, monkeypatch):
    reached, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(running, "warm_up", lambda *_, **__: (reached.set(), go_on.wait(120)))
    with server_thread(lambda: llm, wait=False) as server:
        reached.wait(120)
        statuses = [server.get(path).status_code for path in ("/health", "/props", "/")]
        go_on.set()
        assert statuses == [503, 503, 200]
        eventually(lambda: server.get("/health").json() == {"status": "ok"})


@pytest.mark.sweep
def test_nothing_compiles_after_the_warm_up(llm, caplog):
    jax.clear_caches()
    with server_thread(lambda: llm) as server, caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        for n in 1, 2, SLOTS:
            server.ask("/v1/chat/completions", messages=HELLO, n=n, max_tokens=9, mirostat=2)
            server.ask("/completion", prompt=random_tokens(19, n), n=n, n_predict=9, n_probs=2)
            server.ask("/v1/completions", prompt=["a" * n] * n, echo=True, logprobs=1, regex="b+")
        server.ask("/completion", **ENDLESS | {"prompt": random_tokens(CONTEXT), "n_predict": 9})
        assert [x.message for x in caplog.records if "XLA compilation" in x.message] == []
        jax.jit(lambda x: x)(1)
        assert "XLA compilation" in caplog.text


@pytest.mark.sweep
def test_the_warm_up_readies_long_prompts_without_running_them(load_alike, monkeypatch):
    llm, sizes, fills = load_alike(batch_size=256), [], []
    run, fill = Runner.run, programs._fill

    def counted(runner, plan):
        sizes.append(sum(len(each.tokens) for each in plan.scheduled))
        return run(runner, plan)

    monkeypatch.setattr(Runner, "run", counted)
    running.warm_up(llm.engine, stopping=lambda: False)
    assert max(sizes) == 17
    monkeypatch.setattr(programs, "_fill", lambda calls: fills.append(calls) or fill(calls))
    with llm.stream(random_tokens(200), max_tokens=3) as stream:
        stream.completion()
    llm.generate([random_tokens(100, seed) for seed in (1, 2)], max_tokens=3)
    assert 200 in sizes and not fills


def test_the_help_shows_the_sampler_of_most_routes():
    shown = " ".join(CliRunner().invoke(serve.command, ["--help"]).output.split())
    assert "the model's, else" not in shown and "0 is greedy. [1]" in shown


def test_a_failed_step_fails_its_requests_and_no_later_ones(llm, monkeypatch):
    with server_thread(lambda: llm) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "run", lambda *_: 1 / 0)
            assert server.refusal("/completion", 500, prompt="a")["type"] == "server_error"
        assert server.ask("/completion", prompt="a", n_predict=1)["tokens_predicted"] == 1


def test_a_fault_of_the_server_is_answered_and_counted_like_any_reply(llm, monkeypatch):
    monkeypatch.setattr("jaxllm.server.protocols.native.tokenize", lambda *_: 1 / 0)
    with server_thread(lambda: llm) as server:
        response = server.post("/tokenize", json={"content": "a"})
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert response.headers["x-content-type-options"] == "nosniff"
        assert '"500"} 1.0' in httpx.get(f"{server.url}/metrics", trust_env=False).text


def test_the_fingerprint_follows_all_that_changes_a_reply(load_alike):
    def fingerprint(defaults=None, **arguments):
        return Service(
            load_alike(**arguments), None, ServerSettings(defaults=defaults or {})
        ).fingerprint()

    usual = fingerprint()
    assert fingerprint(slots=2, batch_size=4, draft_ngram=True) == usual
    others = [
        fingerprint({"temperature": 0.5}),
        fingerprint(context=512),
        fingerprint(cache_type="f32"),
        fingerprint(quantize="q8_0"),
        fingerprint(chat_template="{{ messages }}"),
    ]
    assert len({usual, *others}) == 6
    assert fingerprint(chat_template="{{ strftime_now('%d') }}").count("-") == usual.count("-") + 1
    assert fingerprint(inexact=True) is None


def test_a_server_that_cannot_start_says_why(tiny, server, capsys):
    cases = {
        "Address already in use": ("--port", server.base_url.port),
        "API key": ("--api-key", ""),
        "an origin looks like": ("--allow-origin", "localhost"),
        "does not exist": ("--slot-save-path", tiny() / "absent"),
        "--data-parallel": ("--data-parallel", 4096),
        "keep is": ("--context-shift", "--keep", CONTEXT),
        "top_p": ("--top-p", 3),
    }
    for cause, flags in cases.items():
        assert jaxllm.cli.run(
            list(map(str, ["serve", "-m", tiny(), *SHAPE[:-2], "--port", 0, *flags]))
        )
        assert cause in capsys.readouterr().err.splitlines()[-1]
