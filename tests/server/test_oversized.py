"""Every route refuses a text from its size. Only that refusal says "at least"."""

import pytest

HUGE = "The farmer counted his sheep twice, and found 17 gone. " * 20_000
CHAT = {"messages": [{"role": "user", "content": HUGE}], "max_tokens": 1}
REQUESTS = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/apply-template": CHAT,
    "/v1/responses": {"input": HUGE},
    "/v1/completions": {"prompt": ["Hi", HUGE]},
    "/v1/embeddings": {"input": HUGE},
    "/completion": {"prompt": [5, *[HUGE[:1000]] * 1000]},
    "/tokenize": {"content": HUGE},
}


@pytest.mark.parametrize("route", REQUESTS)
def test_it_is_refused_before_it_is_tokenized(server, route):
    message = server.refusal(route, **REQUESTS[route])["message"]
    assert "the prompt is too long: it has at least" in message


def test_a_text_well_beyond_the_context_can_still_be_counted(server):
    assert len(server.ask("/tokenize", content=HUGE[:50_000])["tokens"]) > 10_000
