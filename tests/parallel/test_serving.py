"""A server with several copies of the model."""

import asyncio
from types import SimpleNamespace

import pytest

from jaxllm.engine.parallel.routing import Router
from jaxllm.server import running
from tests.parallel import jobs
from tests.server.conftest import ENDLESS, server_thread
from tests.support import random_tokens

A, B = (random_tokens(40, seed) for seed in (1, 2))


def test_a_request_follows_its_prefix_unless_that_copy_is_a_batch_ahead():
    router = Router(3, slots=4)

    def choose(tokens, busy):
        return router.choose(SimpleNamespace(tokens=tokens, variant=""), busy)

    assert [choose(A * 9, [1, 0, 1]), choose(B * 9, [0, 0, 0])] == [1, 0]
    for turn in range(20):  # A long chat does not push the other one out.
        assert choose(B * 9 + [7] * turn, [3, 0, 0]) == 0
    assert choose(A * 10, [0, 3, 0]) == 1
    assert choose(A[:20] + B, [2, 2, 1]) == 2
    assert choose([1, 2], [1, 1, 0]) == choose([1, 2, 3], [0, 0, 0]) == 2
    assert choose(A * 11, [0, 4, 1]) == 0


def serve_two_copies(folder, slot_folder):
    llm = jobs.load(folder, data_parallel=2)
    expected = [x.tokens for x in asyncio.run(llm.agenerate([A, B], temperature=0, max_tokens=6))]
    assert all(engine.rows() for engine in llm.engine.engines.values())
    assert expected == [x.tokens for x in llm.generate([B, A], temperature=0, max_tokens=6)][::-1]
    for engine in llm.engine.engines.values():
        engine.evict()
    running.warm_up = lambda *_, **__: None
    with server_thread(lambda: llm, slot_folder=slot_folder) as server:

        def ask(prompt, **fields):
            fields |= {"temperature": 0, "n_predict": 6, "return_tokens": True}
            return server.ask("/completion", prompt=prompt, **fields)

        def where(prompt, **fields):
            reply = ask(prompt, **fields)
            return reply["id_slot"], reply["timings"]["cache_n"]

        assert [(x["id_slot"], x["tokens"]) for x in ask([A, B])] == list(enumerate(expected))
        assert [where(x) for x in (B, B, A)] == [(1, 39), (1, 39), (0, 39)]
        assert server.get("/props").json()["total_slots"] == 2
        cells = server.cells()
        starts = {x["runs"][0][0] * 2 // cells["cells"] for x in cells["sequences"]}
        assert starts == {0, 1} and cells["used"] == server.metric("llamacpp:kv_cache_tokens")

        server.ask("/slots/1?action=save", filename="b")
        server.ask("/slots/1?action=erase")
        server.ask("/slots/0?action=restore", filename="b")
        assert [where(B, id_slot=slot) for slot in (0, 1)] == [(0, 39), (1, 0)]

        with server.events("/completion", **ENDLESS, id_slot=1) as events:
            next(events)
            slots = server.get("/slots").json()
            assert [(x["id"], x["is_processing"]) for x in slots] == [(0, False), (1, True)]
            assert server.metric("llamacpp:requests_processing") == 1
            assert ask(A[::-1])["id_slot"] == 0
        server.wait_until_idle()
        assert server.metric("jaxllm:completions_total", reason="cancelled") == 1


@pytest.mark.sweep
def test_a_server_shares_its_requests_out_and_shows_every_copy(on_four_devices, tiny, tmp_path):
    on_four_devices(serve_two_copies, tiny(), tmp_path)
