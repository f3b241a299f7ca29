"""Many clients at once, some of them slow or gone."""

import contextlib
import itertools
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

from jaxllm.options import LLAMA_CPP_DEFAULTS
from tests.server.conftest import (
    BATCH,
    CELLS,
    CONTEXT,
    ENDLESS,
    QUEUE,
    SLOTS,
    eventually,
    server_thread,
)
from tests.support import random_tokens

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
VARIANTS = [
    {},
    {"temperature": 0},
    {"mirostat": 2},
    {"top_k": 5, "repeat_penalty": 1.2},
    {"stop": ["e", "th"]},
    {"regex": "[a-f]{3,30}"},
]


def unread(server, path, **fields):
    """Sends a request, and returns its socket without reading anything."""
    body = json.dumps(fields).encode()
    connection = socket.create_connection((server.base_url.host, server.base_url.port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def mixed_request(index):
    rng = random.Random(index)
    options = {"seed": index, "max_tokens": rng.randint(1, 40), **rng.choice(VARIANTS)}
    path, text = rng.choice([CHAT, TEXT, NATIVE]), "The weather " * rng.randint(1, 5)
    prompt = random_tokens(rng.randint(1, 60), seed=index % 5)
    if index % 25 == 0:  # Two of these overflow the pool, and each its context.
        path, prompt = NATIVE, random_tokens(CONTEXT - 5, seed=index)
        options |= {"context_shift": True, "max_tokens": 30}
    if path == CHAT:
        fields = {"messages": [{"role": "user", "content": text}], "logprobs": True}
        return path, options | fields, options | {"prompt": text, "chat": True}
    options["prompt"] = prompt
    if path == TEXT:
        return path, options | {"logprobs": 0}, options
    return path, options | {"n_probs": 1}, LLAMA_CPP_DEFAULTS | options


def text_and_logprobs(path, reply):
    if path == NATIVE:
        return reply["content"], [x["logprob"] for x in reply["completion_probabilities"]]
    [choice] = reply["choices"]
    if path == TEXT:
        return choice["text"], choice["logprobs"]["token_logprobs"]
    entries = choice["logprobs"]["content"] if choice["logprobs"] else []
    message = choice.get("message") or choice["delta"]
    return message.get("content", ""), [x["logprob"] for x in entries]


def test_mixed_requests_with_disconnects_equal_their_solo_runs(server, llm):
    def visit(index):
        path, request, _ = mixed_request(index)
        manner = random.Random(-index).choice(["whole", "stream"] * 4 + ["leave", "vanish"])
        if manner == "vanish":
            return unread(server, path, **request).close()
        if manner == "leave":
            with server.events(path, **request | {"max_tokens": 500}) as events:
                return next(events) and None
        if manner == "whole":
            return text_and_logprobs(path, server.ask(path, **request))
        events = [x for x in server.all_events(path, **request) if x != "[DONE]"]
        texts, logprobs = zip(*(text_and_logprobs(path, event) for event in events), strict=True)
        return "".join(texts), [x for some in logprobs for x in some]

    with ThreadPoolExecutor(32) as clients:
        results = list(clients.map(visit, range(200)))
    assert 20 < results.count(None) < 60
    for index, result in enumerate(results):
        if result:
            path, _, request = mixed_request(index)
            [solo] = llm.generate([request])
            unlisted = path == CHAT and solo.tokens[-1] in llm.tokenizer.end_tokens
            assert result == (solo.text, solo.logprobs[: len(solo.tokens) - unlisted]), index

    server.wait_until_idle()
    assert server.metric("jaxllm:completions_total", reason="cancelled") > 0
    assert not any(sequence["running"] for sequence in server.cells()["sequences"])
    # No cell is lost either: all that are in use belong to a cached sequence.
    runs = [run for sequence in server.cells()["sequences"] for run in sequence["runs"]]
    listed = {cell for first, count in runs for cell in range(first, first + count)}
    assert len(listed) == server.cells()["used"] <= CELLS


def test_a_disconnect_frees_its_cells(llm):
    with server_thread(lambda: llm) as server:
        assert server.cells()["used"] == 0
        for stream in True, False:
            with unread(server, NATIVE, **ENDLESS, stream=stream, n=SLOTS + 2):
                eventually(lambda: server.cells()["used"] > 20 and server.cells()["waiting"] >= 2)
            server.wait_until_idle()
            # All that may stay is the prompt that its samples took from one another.
            assert server.cells()["used"] < len(llm.tokenizer.encode(ENDLESS["prompt"]))
        assert server.metric("jaxllm:completions_total", reason="cancelled") == 2 * (SLOTS + 2)


def test_a_slow_reader_stalls_nobody(server):
    # About 6 MB of events, which is more than the sockets between the two can hold.
    request = {"prompt": "a", "n_predict": 1000, "ignore_eos": True, "n_probs": 20, "n": 4}
    before = server.metric("llamacpp:tokens_predicted_total")
    with unread(server, NATIVE, **request, stream=True) as connection:
        eventually(lambda: server.metric("llamacpp:tokens_predicted_total") == before + 4000)
        assert server.ask(NATIVE, prompt="a", n_predict=1)["tokens_predicted"] == 1
        connection.settimeout(120)
        with connection.makefile("rb") as lines:
            received = b"".join(iter(lines.readline, b"0\r\n"))
    assert received.count(b'"stop":false') == 4000


def test_ten_times_the_queue_is_served_or_refused(llm):
    queue, request = 8, {"prompt": "a", "seed": 1, "max_tokens": 4}
    [solo] = llm.generate([request])
    with server_thread(lambda: llm, max_queue=queue) as server, ThreadPoolExecutor(80) as clients:
        with server.events(NATIVE, **ENDLESS, n=SLOTS) as events:  # which takes every slot
            next(events)
            futures = [clients.submit(server.post, TEXT, json=request) for _ in range(10 * queue)]
            eventually(lambda: sum(future.done() for future in futures) == 9 * queue)
        responses = [future.result() for future in futures]
        served = [x.json()["choices"][0]["text"] for x in responses if x.status_code == 200]
        assert served == [solo.text] * queue
        refused = [x for x in responses if x.status_code == 503 and x.headers["retry-after"]]
        assert [x.json()["error"]["type"] for x in refused] == ["unavailable_error"] * 9 * queue
        assert len(server.ask(TEXT, **request, n=SLOTS + queue)["choices"]) == SLOTS + queue


def test_a_stream_that_waits_for_its_first_token_sends_comments(llm, monkeypatch):
    monkeypatch.setattr("jaxllm.server.replies._PING_SECONDS", 0.01)
    request = {"prompt": "a", "n_predict": 1, "stream": True}
    with server_thread(lambda: llm) as server, contextlib.ExitStack() as waiting:
        with llm.engine.paused():
            lines = waiting.enter_context(server.stream("POST", NATIVE, json=request)).iter_lines()
            assert [next(lines) for _ in range(4)] == [": ping", ""] * 2
        assert '"stop":true' in "".join(lines)


def test_a_long_prompt_pauses_a_stream_by_one_chunk_at_most(llm, monkeypatch):
    with server_thread(lambda: llm, max_queue=QUEUE) as server:
        worker, prompt, seen = server.server._worker.threads[0], random_tokens(800, 5), []
        publish = worker._publish

        def record():
            publish()
            if len(worker._active) == 2:
                (_, stream), (long, _) = worker._active.items()
                seen.append((long.evaluated, stream.seen))

        monkeypatch.setattr(worker, "_publish", record)
        with server.events(NATIVE, **ENDLESS) as events:
            next(events)
            server.ask(NATIVE, prompt=prompt, n_predict=1)
    assert len(seen) >= 800 // BATCH
    for (read, sent), (read_next, sent_next) in itertools.pairwise(seen):
        assert 0 < read_next - read < BATCH
        assert sent_next == sent + 1
