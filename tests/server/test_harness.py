"""lm-evaluation-harness's `local-completions` client, against its in-process back end."""

import pytest

from tests.server.conftest import CONTEXT

PAIRS = [
    ("Once upon a time", " there was a model"),
    ("Once upon a time", " there were friends 🚲"),
    ("The user and the ", "assistant"),
]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_scores_equal_the_in_process_back_ends(server, llm, tiny, batch_size, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from jaxllm.evaluation.harness import JaxllmLM

    remote = LocalCompletionsAPI(
        model=str(tiny()),
        base_url=f"{server.url}/v1/completions",
        batch_size=batch_size,
        max_length=CONTEXT,
        add_bos_token=True,
    )
    local = JaxllmLM(llm)

    def both(kind, arguments):
        requests = [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]
        return getattr(remote, kind)(requests), getattr(local, kind)(requests)

    nexts = {x: llm.generate(x, temperature=0, max_tokens=1)[0].text for x in "ABCDEFGHIJKLMNOP"}
    likeliest = [(prompt, text) for prompt, text in nexts.items() if text.isascii() and text]
    theirs, ours = both("loglikelihood", PAIRS + likeliest)
    assert theirs == ours
    assert {greedy for _, greedy in ours} == {True, False}
    settings = {"until": ["e"], "max_gen_toks": 12}
    theirs, ours = both("generate_until", [(prompt, settings) for prompt, _ in PAIRS])
    assert theirs == ours
    assert any(ours)
