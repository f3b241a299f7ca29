"""The commands score and perplexity."""

import itertools

import numpy as np
import pytest
from scipy import stats

from jaxllm.evaluation import perplexity
from tests.cli.conftest import SHAPE
from tests.evaluation.conftest import cli, write
from tests.tiny_models import BOS

TEXT = "Once upon a time, 12 small models </s> wrote words.\nThey talked about the weather. " * 2


@pytest.fixture
def run(tiny):
    return lambda command, *flags: cli(command, "-m", tiny(), *SHAPE, *flags)


def test_a_completion_scores_as_it_was_generated(run, tmp_path):
    made = run("generate", "-p", "Once", "--chat", "-n", 9, "-s", 1, "--json").record
    lines = [
        {"Prompt": "Once", "continuation": made["tokens"]},
        {"prompt": [0, 9], "continuation": " a time", "chat": False, "top_logprobs": 2},
    ]
    first, second = run("score", "--prompts", write(tmp_path / "x", lines), "--chat").records
    assert first["logprobs"] == made["logprobs"]
    assert [len(top) for top in second["top_logprobs"]] == [2] * len(second["tokens"])


def test_one_pair_is_shown_by_token(run, llm):
    [score] = llm.score([("Once\n", " upon a")])
    out = run("score", "-p", "Once\\n", "--continuation", " upon a", "--top-logprobs", 1).out
    *tokens, total = out.splitlines()
    assert [float(line.split()[0]) for line in tokens] == [round(x, 4) for x in score.logprobs]
    assert total.split(None, 1) == [f"{score.logprob:.4f}", "in all; not greedy"]


def test_bad_pairs_are_refused_before_any_output(run, tmp_path):
    lines = [{"prompt": "a", "continuation": "b"}, {"prompt": "a", "continuation": ""}]
    result = run("score", "--prompts", write(tmp_path / "x", lines))
    assert "line 2: the continuation is empty" in result.error
    assert not result.out
    assert "--continuation" in run("score", "-p", "a").error


def test_windows_score_no_token_twice_and_miss_only_their_first(llm):
    for length, window, stride in itertools.product(range(2, 14), range(2, 7), range(1, 7)):
        if stride <= window:
            text = "ABCDEFGHJKLMN"[: length - 1]
            windows = list(perplexity.Windows(llm, text, window, stride))
            scored = "".join(llm.tokenizer.decode(targets) for _, targets in windows)
            kept = [x for place, x in enumerate(text, 1) if stride < window or place % window]
            assert scored == "".join(kept)
            assert all(a[0] == BOS and b and len(a + b) <= window for a, b in windows)
            assert all(len(a + b) == window for a, b in windows[:-1])


@pytest.mark.parametrize("stride", [48, 20])
def test_perplexity_and_divergence_are_those_of_transformers(
    run, llm, tiny, tmp_path, reference_logprobs, monkeypatch, stride
):
    tokens, done, ours, theirs, targets = (
        llm.tokenizer.encode(TEXT, parse_special=False),
        0,
        [],
        [],
        [],
    )
    for start in range(0, len(tokens), stride):
        window = [BOS, *tokens[start + 1 : start + 48]]
        first, done = max(done - start, 1), start + len(window)
        ours += list(reference_logprobs(window)[first - 1 : -1])
        theirs += list(reference_logprobs(window, seed=1)[first - 1 : -1])
        targets += window[first:]
    q, p = np.array(ours), np.array(theirs)
    losses, kl = -q[range(len(q)), targets], stats.entropy(np.exp(p), np.exp(q), axis=1)

    monkeypatch.setattr(perplexity, "CHUNK", 16)
    path = write(tmp_path / "text", "\ufeff" + TEXT.replace("\n", "\r\n"))
    flags = "-f", path, "--window", 48, "--stride", stride
    alone = run("perplexity", *flags, "--json").record
    both = run("perplexity", *flags, "--json", "--reference", tiny(seed=1)).record
    assert alone.items() <= both.items()
    expected = {
        "tokens": len(targets),
        "perplexity": np.exp(losses.mean()),
        "perplexity_error": np.exp(losses.mean()) * stats.sem(losses),
        "reference_perplexity": np.exp(-p[range(len(p)), targets].mean()),
        "kl_divergence": kl.mean(),
        "kl_divergence_error": stats.sem(kl),
        "same_top_token": np.mean(p.argmax(1) == q.argmax(1)),
    }
    assert {name: both[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_a_model_does_not_diverge_from_itself(run, tiny, tmp_path):
    flags = "-f", write(tmp_path / "text", TEXT), "--reference", tiny(), "--chunks", 1
    out = run("perplexity", *flags).out
    assert "KL divergence   0.000000 ± 0.000000" in out
    assert "63 (1 windows of 64, stride 64)" in out


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("\n", (), "is empty"),
        (TEXT, ("--window", 65), "the window must be a whole number from 2 to 64"),
        (TEXT, ("--window", 8, "--stride", 9), "the stride must be a whole number from 1 to 8"),
    ],
)
def test_impossible_windows_are_refused(run, tmp_path, text, flags, cause):
    assert cause in run("perplexity", "-f", write(tmp_path / "text", text), *flags).error
