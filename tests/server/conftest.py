import contextlib
import copy
import json
import os
import re
import subprocess
import threading
import time
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from jaxllm.server.running import Server
from jaxllm.server.settings import ServerSettings
from jaxllm.server.worker import Worker
from tests.scripted import THINKING
from tests.support import command

# One shape everywhere, so that it is compiled once. A prompt with tools needs this context.
CONTEXT, SLOTS, BATCH, CELLS, QUEUE = 1024, 4, 16, 1536, 64
SHAPE = ("-c", CONTEXT, "-np", SLOTS, "-b", BATCH, "--cells", CELLS, "-t", 1)
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "Once", "n_predict": -1, "ignore_eos": True, "context_shift": True}


class Client(httpx.Client):
    def __init__(self, url, **details):
        super().__init__(base_url=url, timeout=120, trust_env=False, **details)
        self.url = url

    def ask(self, path, **fields):
        response = self.post(path, json=fields)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **fields):
        response = self.post(path, content=json.dumps(fields))
        assert response.status_code == status, response.text
        return response.json()["error"]

    @contextlib.contextmanager
    def events(self, path, **fields):
        with self.stream("POST", path, json=fields | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"] == "text/event-stream"
            data = (line for line in response.iter_lines() if line.startswith("data: "))
            lines = (line.removeprefix("data: ") for line in data)
            yield (line if line == "[DONE]" else json.loads(line) for line in lines)

    def all_events(self, path, **fields):
        with self.events(path, **fields) as events:
            return list(events)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(x.value for x in samples if x.name == name and x.labels == labels)

    def cells(self):
        return self.get("/cells").json()

    def wait_until_idle(self):
        gauges = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
        eventually(lambda: not any(map(self.metric, gauges)))


def thinking(thought):
    return f"<think>\n{thought}\n</think>\n\n"


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def eventually(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.02)


@contextlib.contextmanager
def server_process(model, log, *flags):
    arguments = command("serve", "-m", model, *SHAPE, "--port", 0, *flags)
    environment = {name: x for name, x in os.environ.items() if name != "JAXLLM_API_KEY"}
    with (
        log.open("w") as file,
        subprocess.Popen(arguments, stderr=file, env=environment) as process,
    ):
        try:
            eventually(lambda: "ready on" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            with Client(re.search(r"ready on (\S+)", log.read_text())[1]) as client:
                client.process, client.log = process, log
                yield client
        finally:
            process.kill()
    assert "Traceback" not in log.read_text()


@contextlib.contextmanager
def server_thread(load, wait=True, **settings):
    """A server in this process, for tests that look inside or need other settings."""
    server = Server(ServerSettings(**{"port": 0} | settings))
    thread = threading.Thread(target=server.run, args=[load])
    thread.start()
    try:
        with Client(server.url) as client:
            client.server = server
            eventually(lambda: not wait or client.get("/health").is_success)
            yield client
    finally:
        server.drain()
        thread.join()


@pytest.fixture(scope="session")
def slot_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


@pytest.fixture(scope="session")
def server(tiny, tmp_path_factory, slot_folder):
    flags = "--slot-save-path", slot_folder, "--max-queue", QUEUE, "--alias", "tiny"
    with server_process(tiny(), tmp_path_factory.mktemp("log") / "server.log", *flags) as client:
        yield client


@pytest.fixture(scope="session")
def load_alike(load):
    shape = {"context": CONTEXT, "slots": SLOTS, "batch_size": BATCH, "cells": CELLS}
    return lambda **arguments: load(**shape | arguments)


@pytest.fixture(scope="session")
def llm(load_alike):
    """The same model in this process: what every reply is compared with."""
    return load_alike()


@pytest.fixture(scope="session")
def thinker(load_alike):
    """A server in this process, so that it can be scripted, whose template thinks and calls."""
    llm, key = load_alike(chat_template=THINKING), "sesame"
    with contextlib.ExitStack() as stack:
        with mock.patch("jaxllm.server.running.warm_up"):
            client = stack.enter_context(server_thread(lambda: llm, api_key=key))
        client.llm, client.key, client.headers["x-api-key"] = llm, key, key
        yield client


@pytest.fixture
def submitted(thinker, monkeypatch):
    """What that server has asked of its engine."""
    records, submit = [], Worker.submit

    def recording(worker, requests, stream, slot):
        job, prompt = submit(worker, requests, stream, slot), requests[0].tokens
        prompt = thinker.llm.tokenizer.decode(prompt, special=True)
        records.append(SimpleNamespace(job=job, request=requests[0], prompt=prompt))
        return job

    monkeypatch.setattr(Worker, "submit", recording)
    return records


@pytest.fixture(scope="session")
def client(server):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, http_client=http)


def spoiled(request, odd, rng):
    """A copy with one of the `odd` values in some place, at any depth."""
    request = place = json.loads(json.dumps(request))
    while True:
        key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not (isinstance(place[key], dict | list) and place[key] and rng.random() < 0.8):
            break
        place = place[key]
    place[key] = copy.deepcopy(rng.choice(odd))
    return request
