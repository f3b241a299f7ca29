"""A route that runs the model refuses a text from its size. Only that refusal says "at least"."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

HUGE = "The farmer counted his sheep twice, and found 17 gone. " * 20_000
CHAT = {"messages": [{"role": "user", "content": HUGE}], "max_tokens": 1}
REQUESTS = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": HUGE},
    "/v1/completions": {"prompt": ["Hi", HUGE]},
    "/v1/embeddings": {"input": HUGE},
    "/completion": {"prompt": [5, *[HUGE[:1000]] * 1000]},
}


@pytest.mark.parametrize("route", REQUESTS)
def test_it_is_refused_before_it_is_tokenized(server, route):
    message = server.refusal(route, **REQUESTS[route])["message"]
    assert "the prompt is too long: it has at least" in message


@pytest.mark.sweep
def test_a_text_of_any_length_can_be_counted(server, llm):
    tokens = server.ask("/tokenize", content=HUGE)["tokens"]
    assert len(tokens) > 2**18 and llm.tokenizer.decode(tokens).strip() == HUGE.strip()
    assert server.ask("/v1/messages/count_tokens", **CHAT)["input_tokens"] > 2**18


def test_large_texts_are_tokenized_on_one_thread(thinker, monkeypatch):
    def encode(text, **switches):
        threads.add(threading.current_thread())
        threading.Event().wait(0.02)  # so that the requests overlap
        return [1]

    threads = set()
    monkeypatch.setattr(thinker.llm.tokenizer, "encode", encode)
    with ThreadPoolExecutor(4) as clients:
        replies = list(clients.map(lambda x: thinker.ask("/tokenize", content=x), [HUGE] * 4))
    assert replies == [{"tokens": [1]}] * 4 and len(threads) == 1
