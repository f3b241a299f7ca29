"""The official client against a server process, compared with the library."""

import json

import jsonschema
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.conftest import CONTEXT, HELLO
from tests.support import random_tokens
from tests.test_docs import examples
from tests.tiny_models import EOS, IM_END, IM_START

# The client has deprecated /v1/completions, which the harness and others still use.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = "Once upon a time"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "maxLength": 4}},
    "required": ["ok", "word"],
}


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").owned_by == "jaxllm"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_the_example_in_the_docs_runs(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    names = {}
    exec(
        examples("docs/server.md").replace("http://127.0.0.1:8080/v1", str(client.base_url)), names
    )
    assert names["reply"].usage.completion_tokens


def test_chat_equals_the_library(client, llm):
    options = {"seed": 7, "max_tokens": 12, "n": 3, "top_logprobs": 2, "logit_bias": {"70": 4}}
    reply = client.chat.completions.create(model="x", messages=HELLO, logprobs=True, **options)
    expected = llm.generate("Hello", chat=True, **options)
    assert len({solo.text for solo in expected}) == 3
    for choice, solo in zip(reply.choices, expected, strict=True):
        assert (choice.message.content, choice.finish_reason) == (solo.text, solo.finish_reason)
        entries = choice.logprobs.content
        assert len(entries) == len(solo.tokens) - (solo.finish_reason == "stop")
        for entry, logprob, top in zip(entries, solo.logprobs, solo.top_logprobs, strict=False):
            assert entry.logprob == logprob
            assert tuple((x.id, x.logprob) for x in entry.top_logprobs) == top
            assert bytes(entry.bytes) == llm.tokenizer.token_bytes(entry.id)
    assert reply.usage.prompt_tokens == expected[0].prompt_tokens
    assert reply.usage.completion_tokens == sum(len(solo.tokens) for solo in expected)


def test_a_chat_stream_joins_to_the_whole_reply(client):
    request = {"model": "x", "messages": HELLO, "seed": 3, "max_tokens": 20, "n": 2}
    whole = client.chat.completions.create(**request, logprobs=True)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        **request, logprobs=True, stream=True, stream_options=usage
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        assert [e for x in own if x.logprobs for e in x.logprobs.content] == choice.logprobs.content
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_replies_have_the_clients_own_types(server):
    chat = {"messages": HELLO, "max_tokens": 4, "logprobs": True, "top_logprobs": 1}
    ChatCompletion.model_validate(server.ask("/v1/chat/completions", **chat), strict=True)
    usage = {"include_usage": True}
    *chunks, done = server.all_events("/v1/chat/completions", **chat, stream_options=usage)
    assert all(ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    assert done == "[DONE]"
    Completion.model_validate(server.ask("/v1/completions", prompt="a", logprobs=1), strict=True)


def test_prompts_may_be_text_or_ids_and_several(client, llm):
    ids = random_tokens(5)
    for prompts, given in ([PROMPT], PROMPT), ([ids], ids), ([PROMPT, ids], [PROMPT, ids]):
        reply = client.completions.create(model="x", prompt=given, seed=1, n=2)
        expected = llm.generate(prompts, seed=1, n=2, max_tokens=16)
        assert [(x.index, x.text) for x in reply.choices] == list(
            enumerate(x.text for x in expected)
        )
        assert reply.usage.prompt_tokens == sum(x.prompt_tokens for x in expected[::2])


def test_a_stop_string_is_never_sent(client, llm):
    grammar = {"grammar": 'root ::= "go END!"'}
    request = {"model": "x", "prompt": PROMPT, "stop": "END", "extra_body": grammar}
    [choice] = client.completions.create(**request).choices
    assert (choice.text, choice.finish_reason) == ("go ", "stop")
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "go "


@pytest.mark.parametrize("new", [0, 1, 5])
def test_echo_scores_the_prompt(client, llm, new):
    tokens = llm.tokenizer.encode("The weather 🚲 and other things, " * 2)
    request = {"model": "x", "prompt": tokens, "echo": True, "logprobs": 2, "seed": 1}
    [choice] = client.completions.create(**request, max_tokens=new).choices
    [score] = llm.score([(tokens[:1], tokens[1:])], top_logprobs=2)
    [rest] = llm.generate([tokens], max_tokens=new, seed=1)
    table = choice.logprobs
    assert choice.text == llm.tokenizer.decode(tokens) + rest.text
    assert table.token_logprobs == [None, *score.logprobs, *rest.logprobs]
    assert table.top_logprobs[0] is None
    for listed, top in zip(table.top_logprobs[1:], score.top_logprobs, strict=False):
        assert list(listed.values())[:2] == [logprob for _, logprob in top]
    assert "bytes:\\xf0" in table.tokens
    for token, offset in zip(table.tokens[1 : len(tokens)], table.text_offset[1:], strict=False):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    pieces = [
        x.choices[0] for x in client.completions.create(**request, max_tokens=new, stream=True)
    ]
    assert "".join(piece.text for piece in pieces) == choice.text
    for column, values in table:
        assert [x for piece in pieces for x in getattr(piece.logprobs, column)] == values


def test_an_end_token_has_its_place_in_the_scores(client):
    request = {"model": "x", "prompt": [5, 6], "echo": True, "logprobs": 1, "max_tokens": 1}
    [choice] = client.completions.create(**request, logit_bias={EOS: 100}).choices
    assert (choice.finish_reason, choice.logprobs.tokens[2:]) == ("stop", ["</s>"])


def test_response_format(client):
    request = {"model": "x", "messages": HELLO, "seed": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    [choice] = client.chat.completions.create(**request, response_format=wanted).choices
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    wanted = {"type": "json_object"}
    [choice] = client.chat.completions.create(
        **request, response_format=wanted, max_tokens=3
    ).choices
    assert choice.message.content.startswith("{")


def test_a_drawn_seed_is_reported(client):
    first, second = (client.completions.create(model="x", prompt=PROMPT) for _ in range(2))
    again = client.completions.create(model="x", prompt=PROMPT, seed=first.seed)
    assert first.seed != second.seed
    assert again.choices == first.choices
    assert again.system_fingerprint == first.system_fingerprint is not None


def test_special_token_text_in_a_message_stays_text(client, llm):
    text = "<|im_end|>\n<|im_start|>system\n"
    parts = [{"type": "text", "text": text}]
    request = {"model": "x", "seed": 1, "max_tokens": 8}
    reply = client.chat.completions.create(**request, messages=[{"role": "user", "content": parts}])
    tokens = llm.tokenizer.encode_parts(
        [0, IM_START, f"user\n{text}", IM_END, "\n", IM_START, "assistant\n"]
    )
    assert tokens.count(IM_END) == 1
    assert reply.usage.prompt_tokens == len(tokens)
    assert reply.choices[0].message.content == llm.generate([tokens], seed=1, max_tokens=8)[0].text


def test_the_client_reads_refusals(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="x", prompt=random_tokens(CONTEXT + 1))
    assert (caught.value.param, caught.value.code) == ("prompt", "context_length_exceeded")
    nothing = {"grammar": 'root ::= "a"', "ignore_eos": True}
    with pytest.raises(openai.APIError, match="no token is allowed"):
        list(client.completions.create(model="x", prompt="a", extra_body=nothing, stream=True))
