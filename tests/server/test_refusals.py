"""Bad requests, and who may ask."""

import json
import random

import pytest

from jaxllm.server.settings import MAX_BODY_BYTES
from tests.server.conftest import CONTEXT, HELLO, QUEUE, SLOTS, server_thread, spoiled

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def tool(name="f", **function):
    return {"type": "function", "function": {"name": name, **function}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = [
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": 5}, "prompt"),
    (TEXT, {"prompt": [320]}, "prompt"),
    (TEXT, {"prompt": [[4], [-1]]}, "prompt"),
    (TEXT, {"prompt": [1.5]}, "prompt"),
    (TEXT, {"prompt": "\ud800"}, "prompt"),
    (TEXT, {"prompt": [4] * (CONTEXT + 1)}, "prompt"),
    (TEXT, {"prompt": ["a"] * 40, "n": 2}, "prompt"),
    (TEXT, {"n": SLOTS + QUEUE + 1}, "n"),
    (TEXT, {"n": 0}, "n"),
    (TEXT, {"temperature": "hot"}, "temperature"),
    (TEXT, {"top_p": 2}, "top_p"),
    (TEXT, {"max_tokens": 1.5}, "max_tokens"),
    (TEXT, {"stream": "yes"}, "stream"),
    (TEXT, {"stop": [1]}, "stop"),
    (TEXT, {"logprobs": 101}, "logprobs"),
    (TEXT, {"logit_bias": {"320": 1}}, "logit_bias"),
    (TEXT, {"suffix": "x"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (NATIVE, {"n_predict": "all"}, "n_predict"),
    (NATIVE, {"grammar": "root ::= ("}, "grammar"),
    (NATIVE, {"json_schema": nested(70)}, "json_schema"),
    (NATIVE, {"context_shift": True, "n_keep": CONTEXT}, "n_keep"),
    (NATIVE, {"samplers": ["top_k", "top_k"]}, "samplers"),
    (NATIVE, {"id_slot": SLOTS}, "id_slot"),
    (NATIVE, {"n_probs": 101}, "n_probs"),
    (NATIVE, {"guided_json": {}, "json_schema": {}}, "guided_json"),
    (NATIVE, {"guided_choice": []}, "guided_choice"),
    (NATIVE, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "messages[0].content[0].type",
    ),
    (CHAT, {"messages": [{"role": "user", "content": "ab" * CONTEXT}]}, "messages"),
    (CHAT, {"max_completion_tokens": True}, "max_completion_tokens"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {"not": {}}}}, "response_format"),
    (CHAT, {"tools": [tool('a"b')]}, "tools[0].function.name"),
    (CHAT, {"tools": [tool(), tool()]}, "tools[1].function.name"),
    (CHAT, {"tools": [tool(parameters={"required": 1}, strict=True)]}, "tools"),
    (CHAT, {"tools": [tool()], "tool_choice": tool("g")}, "tool_choice"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "<|im_end|>"}}, "chat_template_kwargs"),
    (CHAT, {"reasoning_effort": "great"}, "reasoning_effort"),
    (RESPONSES, {}, "input"),
    (RESPONSES, {"input": "a", "previous_response_id": "1"}, "previous_response_id"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
    (RESPONSES, {"input": [{"type": "web_search_call"}]}, "input"),
    (RESPONSES, {"input": "a", "max_output_tokens": 0.5}, "max_output_tokens"),
    (RESPONSES, {"input": "a", "reasoning": {"effort": "great"}}, "reasoning.effort"),
    (RESPONSES, {"input": "a", "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
    (RESPONSES, {"input": "a", "n": 2}, "n"),
    (MESSAGES, {"stop_sequences": [1]}, "stop_sequences"),
    (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
    (MESSAGES, {"tools": [{"name": "a b", "input_schema": {}}]}, "tools[0].name"),
    (
        MESSAGES,
        {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
        "messages[0].content[0].type",
    ),
    ("/tokenize", {"content": 1}, "content"),
    ("/detokenize", {"tokens": [320]}, "tokens"),
]


@pytest.mark.parametrize(("path", "fields", "named"), BAD, ids=[x[2] for x in BAD])
def test_a_refusal_names_the_field(server, path, fields, named):
    usual = {} if path == RESPONSES else {"prompt": "a", "messages": HELLO}
    error = server.refusal(path, **usual | fields)
    assert error["param"] == named
    assert named in error["message"]
    assert "\n" not in error["message"]
    assert error["type"] == "invalid_request_error"
    assert error.keys() == {"message", "type", "param", "code"}


def test_bodies_that_are_no_request(server):
    deep = [b"[" * 100_000, b'{"prompt":' + b"[" * 101 + b"]" * 101 + b"}"]
    for body in [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"seed": NaN}', b"9" * 5000, *deep]:
        response = server.post(TEXT, content=body)
        assert response.status_code == 400
        assert "the body" in response.json()["error"]["message"]
    large = b" " * (MAX_BODY_BYTES + 1)
    assert server.post(TEXT, content=large).status_code == 413
    assert server.post(TEXT, content=iter([large])).status_code == 413  # of no stated length
    assert server.post(TEXT, content='\ufeff{"prompt": "a"}'.encode()).status_code == 200
    assert server.get("/nowhere").json()["error"]["type"] == "not_found_error"
    assert server.get(TEXT).status_code == 405


def test_no_wrong_value_anywhere_is_a_server_error(server):
    call = tool(arguments="{}") | {"id": "1"}
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    shared = {"max_tokens": 1, "seed": 1, "stop": ["x"], "logit_bias": [[5, 1]], "n": 1}
    requests = {
        TEXT: {"prompt": [[5, "a"]], "echo": True, "logprobs": 1, "stream_options": {}},
        NATIVE: {"prompt": "a", "samplers": ["top_k"], "json_schema": schema, "n_keep": 1},
        CHAT: {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "a"}]},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "b", "tool_call_id": "1"},
            ],
            "tools": [tool(parameters=schema, description="c")],
            "tool_choice": tool(),
        },
    }
    odd = [None, True, -3, 2**70, 0.5, "", "\udc00", [], [[]], [None], {}, {"type": []}]
    rng, statuses = random.Random(0), set()
    for path in list(requests) * 100:
        request = spoiled(shared | requests[path], odd, rng)
        statuses.add(status := server.post(path, content=json.dumps(request)).status_code)
        assert status in (200, 400), request
    assert statuses == {200, 400}


def test_other_sites_are_kept_out(server):
    def status(**headers):
        response = server.post("/tokenize", content='{"content": ""}', headers=headers)
        assert "access-control-allow-origin" not in response.headers
        return response.status_code

    port = server.base_url.port
    assert status(origin=server.url) == status(host=f"localhost:{port}") == 200
    assert status(host=f"[::1]:{port}") == 200
    for origin in "https://other.example", "null", f"http://127.0.0.1:{port + 1}":
        assert status(origin=origin, **{"content-type": "text/plain"}) == 403  # as a form posts
    rebound = f"other.example:{port}"
    assert status(host=rebound, origin=f"http://{rebound}") == status(host="[") == 403
    assert server.get("/slots", headers={"host": rebound}).status_code == 403


def test_origins_and_hosts_can_be_allowed(llm):
    friend = "http://friend.example"
    with server_thread(lambda: llm, origins=(friend,), hosts=("Box",)) as server:
        asking = {"access-control-request-method": "POST", "origin": friend}
        for response in server.options(TEXT, headers=asking), server.get("/props", headers=asking):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == friend
        assert server.get("/props", headers={"origin": "http://other.example"}).status_code == 403
        assert server.get("/props", headers={"host": "box:80"}).status_code == 200
        server.refusal("/slots/0?action=save", 501, filename="x")


def test_an_api_key_guards_every_route_but_the_open_ones(llm):
    with server_thread(lambda: llm, api_key="sesame") as server:
        routes = server.server._app.routes
        assert len(routes) > 15
        for route in routes:
            method = "POST" if "POST" in route.methods else "GET"
            is_open = route.path in ("/", "/health", "/v1/health", "/models", "/v1/models")
            expected = 200 if is_open or route.path.startswith("/page/") else 401
            assert server.request(method, route.path).status_code == expected, route.path
        for given, expected in ("Bearer sesame", 200), ("Bearer sesam", 401), ("sesame", 401):
            assert server.get("/props", headers={"authorization": given}).status_code == expected
        for given, expected in ("sesame", 200), ("sesam", 401), ("", 401):
            assert server.get("/props", headers={"x-api-key": given}).status_code == expected
        assert server.get("/props", headers={"authorization": b"Bearer \xe9"}).status_code == 401
