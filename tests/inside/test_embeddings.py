"""Pooling a point, in the library and over HTTP."""

import numpy as np
import pytest

import jaxllm
from jaxllm.engine.prompts import for_prompt
from tests.engine.conftest import stateful  # noqa: F401
from tests.equality import assert_equal
from tests.inside.test_activations import TOKENS
from tests.inside.test_steering import A
from tests.server.conftest import server_thread
from tests.support import random_tokens


def test_an_embedding_is_the_mean_or_the_last_of_the_activations(load):
    llm = load(cache_type="f32")
    values = np.asarray(jaxllm.activations(llm.model, TOKENS, "*")["final_norm"])
    mean = llm.embed(TOKENS)
    assert_equal(mean, np.float32(values.astype(np.float64).cumsum(1)[:, -1] / 20), strict=True)
    llm.engine.evict()
    assert_equal(llm.embed(TOKENS, pooling="last"), values[:, -1])
    unit = mean / np.linalg.norm(mean, axis=1, keepdims=True)
    np.testing.assert_allclose(llm.embed(TOKENS, normalize=True), unit, rtol=1e-6)
    assert llm.embed([]).shape == (0, 64)


@pytest.mark.sweep
def test_batches_chunks_and_cache_hits_change_no_bit(stateful):  # noqa: F811
    llm, texts = stateful(batch_size=16), [random_tokens(n) for n in (50, 3, 37, 50)]
    point = "layers.1.residual"
    values = np.asarray(jaxllm.activations(llm.model, texts, point)[point], np.float64)
    ends = np.array(list(map(len, texts)))
    expected = {"mean": values.cumsum(1)[:, -1] / ends[:, None], "last": values[range(4), ends - 1]}
    options = {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    [alone] = llm.generate(texts[1], **options)
    with llm.engine.submitted(for_prompt(llm.engine.inputs, texts[1], options)) as [neighbour]:
        for pooling in "last", "mean", "last":
            vectors = llm.embed(texts, pooling=pooling, point=point)
            assert_equal(vectors, np.float32(expected[pooling]))
        assert len(neighbour.chunks) > 10  # it has shared their steps
        assert llm.engine.wait(neighbour).completion().logprobs == alone.logprobs
    steered = llm.embed(
        [{"prompt": texts[0], "steer": {point: A[:32]}}], pooling="last", point=point
    )
    assert_equal(steered[0], np.float32(expected["last"][0]) + A[:32])


@pytest.mark.parametrize(
    ("texts", "arguments", "message"),
    [
        ("a", {"pooling": "max"}, "pooling must be 'mean' or 'last'"),
        ("a", {"point": "layers.*.ffn"}, "pools one point"),
        ("a", {"point": "hidden"}, "no point 'hidden' to pool"),
        (["a", ""], {}, "text 1: the prompt is empty"),
        ([[5] * 65], {}, "context of 64"),
        ([{"prompt": "a", "seed": 1}], {}, "unknown field 'seed'"),
    ],
)
def test_bad_arguments_are_refused(load, texts, arguments, message):
    with pytest.raises(jaxllm.InputError, match=message):
        load().embed(texts, **arguments)


@pytest.mark.sweep
def test_openais_client_gets_the_librarys_bits(load, monkeypatch):
    import openai

    monkeypatch.setattr("jaxllm.server.running.warm_up", lambda *_, **__: None)
    llm, texts = load(), ["Once upon a time", "there was"]
    expected = llm.embed(texts, normalize=True)
    with server_thread(load, alias="tiny") as server:
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=http)
        ids = list(map(llm.tokenizer.encode, texts))
        for given, more in (texts, {}), (ids, {"encoding_format": "float"}):
            reply = client.embeddings.create(model="tiny", input=given, **more)
            assert_equal([x.embedding for x in reply.data], expected)
            assert (reply.model, reply.usage.total_tokens) == ("tiny", sum(map(len, ids)))
        last = server.ask("/v1/embeddings", input=ids[0], pooling="last", normalize=False)
        assert_equal([last["data"][0]["embedding"]], llm.embed(ids[0], pooling="last"))
        bad = {"input": [5] * 65, "dimensions": 8, "point": "x", "steer": {"x": [1]}, "lora": "x"}
        for field, value in [*bad.items(), ("input", ""), ("input", []), ("stream", True)]:
            assert (
                server.refusal("/v1/embeddings", **{"input": "a", field: value})["param"] == field
            )
