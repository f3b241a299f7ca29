"""Every field is honoured, refused or logged."""

import logging

import pytest

from jaxllm.server.fields import Fields
from jaxllm.server.notices import MAX_NOTICES, Notices
from jaxllm.server.options import given_options
from tests.server.conftest import CONTEXT, HELLO

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
SCHEMA = {"enum": ["yes", "no"]}
GRAMMAR = 'root ::= "x" [0-9]'
CHOICES = ["a.b (c)", "d|e\n<f>/", "é\\-#"]


def tokens(server, **fields):
    request = {"prompt": "Once", "seed": 5, "n_predict": 24, "return_tokens": True}
    return server.ask(NATIVE, **request | fields)["tokens"]


SAME = [
    ({"repetition_penalty": 1.5}, {"repeat_penalty": 1.5}),
    ({"guided_json": SCHEMA}, {"json_schema": SCHEMA}),
    ({"guided_regex": "[0-9]{3}"}, {"regex": "[0-9]{3}"}),
    ({"guided_grammar": GRAMMAR}, {"grammar": GRAMMAR}),
    ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
    ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
    ({"structured_outputs": {"regex": "[0-9]{3}"}}, {"regex": "[0-9]{3}"}),
    ({"structured_outputs": {"grammar": GRAMMAR}}, {"grammar": GRAMMAR}),
    ({"temperature": -1}, {"temperature": 0}),
    ({"seed": -2}, {"seed": 2**32 - 2}),
    ({"samplers": ["adaptive_p", "min_p", "infill"]}, {"samplers": ["min_p"]}),
    ({"samplers": "adaptive_p;min_p"}, {"samplers": "m"}),
    ({"samplers": "aim"}, {"samplers": "m"}),
]


@pytest.mark.parametrize(("theirs", "ours"), SAME, ids=[str(x[0]) for x in SAME])
def test_other_servers_spellings(server, theirs, ours):
    assert tokens(server, **theirs) == tokens(server, **ours) != tokens(server)


def test_a_null_template_variable_is_absent():
    body = Fields({"chat_template_kwargs": {"a": None, "b": False}})
    assert [x.value for x in given_options(body, chat=True)] == [{"b": False}]


def test_empty_stop_strings_are_no_stop_strings(server):
    assert tokens(server, stop="") == tokens(server, stop=[""]) == tokens(server)
    reply = server.ask(NATIVE, prompt="a", regex="go END", stop=["", "END"])
    assert reply["content"] == "go "


def test_a_choice_is_taken_literally(server):
    for choice in CHOICES:
        assert server.ask(NATIVE, prompt="a", guided_choice=[choice])["content"] == choice
    reply = server.ask(TEXT, prompt="a", structured_outputs={"choice": ["x", "y"]}, n=16, seed=1)
    assert {choice["text"] for choice in reply["choices"]} == {"x", "y"}


def test_stop_token_ids_and_min_tokens(server):
    usual = tokens(server, ignore_eos=True)
    assert tokens(server, ignore_eos=True, stop_token_ids=[usual[1]]) == usual[:2]
    eager = {"stop_token_ids": [70], "logit_bias": [[70, 100]]}
    assert (len(tokens(server, **eager)), len(tokens(server, **eager, min_tokens=3))) == (1, 4)


def test_llama_cpps_any_seed_is_drawn_on_its_own_route_alone(server):
    request = {"prompt": "a", "max_tokens": 8, "seed": 2**32 - 1}
    first, second = (server.ask(NATIVE, **request) for _ in range(2))
    seed = first["generation_settings"]["seed"]
    assert seed != second["generation_settings"]["seed"]
    assert server.ask(NATIVE, **request | {"seed": seed})["content"] == first["content"]
    assert server.ask(TEXT, **request)["seed"] == 2**32 - 1


def test_a_hundred_alternatives(server):
    [entry] = server.ask(NATIVE, prompt="a", n_predict=1, n_probs=100)["completion_probabilities"]
    scores = {x["id"]: x["logprob"] for x in entry["top_logprobs"]}
    assert len(scores) == 100
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


def test_what_is_ignored_is_logged_once(server):
    request = {
        "messages": [HELLO[0] | {"mood": "calm"}] * 2,
        "max_tokens": 1,
        "user": "me",
        "samplers": ["best"],
        "stream_options": {"include_usage": True, "loud": False},
        "a\nready \x1b[2J%s": 1,
    }
    before = server.log.read_text()
    for _ in range(2):
        server.ask(CHAT, **request)
    lines = server.log.read_text().removeprefix(before).splitlines()
    assert [line.partition(f"{CHAT} ignores ")[2] for line in lines] == [
        r"the field 'a\nready \x1b[2J%s'",
        "the field 'messages[].mood'",
        "the field 'stream_options.loud'",
        "the sampler 'best'",
    ]


def test_notices_have_an_end(caplog):
    notices = Notices()
    with caplog.at_level(logging.WARNING, "jaxllm"):
        for number in range(2 * MAX_NOTICES):
            notices.give(str(number))
    assert len(caplog.messages) == MAX_NOTICES + 1
    assert "no more" in caplog.messages[-1]


def test_openais_routes_need_no_v1(server):
    request = {"prompt": "a", "messages": HELLO, "seed": 1, "max_tokens": 4}
    for path in CHAT, TEXT:
        bare = path.removeprefix("/v1")
        assert server.ask(bare, **request)["choices"] == server.ask(path, **request)["choices"]
    assert server.get("/models").json() == server.get("/v1/models").json()
    error = server.refusal("/completions", prompt=[4] * (CONTEXT + 1))
    assert error["code"] == "context_length_exceeded"
