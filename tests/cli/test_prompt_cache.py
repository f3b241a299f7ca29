"""A prompt cache changes the time that a run takes, and nothing else."""

import json

import pytest

from jaxllm import PromptCache
from tests.cli.conftest import PROMPT, SHAPE, exact
from tests.support import in_new_process, outcome, random_tokens

LONGER = PROMPT + " there was a small model"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache"


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_run_from_a_file_equals_a_run_without_at_every_prefix_length(load, path, temperature):
    stored, plain = random_tokens(18), load()
    load().generate(stored, max_tokens=0, prompt_cache=path)
    options = {"max_tokens": 3, "seed": 5, "temperature": temperature}
    cache = PromptCache(path, read_only=True)
    for length in range(1, len(stored) + 1):
        for ending in ([], [2, 9]):
            prompt = stored[:length] + ending
            [cached] = load().generate(prompt, prompt_cache=cache, **options)
            assert outcome(cached) == outcome(*plain.generate(prompt, **options))
            assert cached.cached_tokens == min(length, len(prompt) - 1)


def test_a_longer_file_leaves_no_stale_logits(generate, path):
    generate("-p", "A joke. No, Zs: Z Z Z Z Z Z", "-n", 0, "--prompt-cache", path)
    stored = path.read_bytes()
    assert generate("-p", "A joke.", "--prompt-cache", path).out == generate("-p", "A joke.").out
    assert path.read_bytes() == stored


def test_the_seed_wins_over_the_file(generate, path):
    cache = ("--prompt-cache", path, "--prompt-cache-all")
    cached = [generate("-p", PROMPT, "-s", seed, *cache).out for seed in (1, 2)]
    assert cached == [generate("-p", PROMPT, "-s", seed).out for seed in (1, 2)]
    assert cached[0] != cached[1]


@pytest.mark.parametrize("prompt", [random_tokens(9), [0]], ids=["nine tokens", "one token"])
@pytest.mark.parametrize("save_all", [False, True])
def test_one_cached_call_gives_one_text_each_time(load, path, prompt, save_all):
    caches = [None, *[PromptCache(path, save_all=save_all)] * 3]
    options = {"max_tokens": 6, "seed": 1, "regex": "[a-z]+"}  # so that no half character is held
    runs = [load().generate(prompt, prompt_cache=x, **options)[0] for x in caches]
    assert [outcome(run) for run in runs] == [outcome(runs[0])] * 4


def test_output_fed_back_matches_its_own_cache(cli, generate, path, tiny):
    cache = ("--prompt-cache", path, "--prompt-cache-all")
    letters = ("-p", PROMPT + ":", "--regex", "[0-9]+")  # which have only one tokenization
    fed = generate(*letters, *cache).out
    count = len(cli("tokenize", "-m", tiny(), "-p", fed, "--ids").record)
    again = generate("-p", fed, *cache)
    assert f"matches {count - 1}/{count} tokens" in again.err  # the last was only drawn
    assert again.out == generate("-p", fed).out


def test_no_tokens_only_builds_the_file_which_a_longer_prompt_extends(cli, generate, path, tiny):
    path.touch()
    built = generate("-p", PROMPT, "-n", 0, "--json", "--prompt-cache", path).record
    short = built["prompt_tokens"]
    assert built["tokens"] == []
    result = generate("-p", LONGER, "--json", "--prompt-cache", path)
    long = result.record["prompt_tokens"]
    assert f"matches {short}/{long} tokens" in result.err
    assert (result.record["cached_tokens"], result.record["timings"]["cache_n"]) == (short, short)
    assert cli("cache", "show", path, "--json").record == {
        "model": str(tiny()),
        "fingerprint": built["fingerprint"],
        "kind": "prompt cache",
        "tokens": long,
        "cells": long,
        "bytes": path.stat().st_size,
        "text": "<s>" + LONGER,
    }
    assert cli("cache", "show", path).out.endswith(f"\n\n<s>{LONGER}\n")


def test_read_only_and_out_leave_the_file_as_it_is(generate, path, tmp_path):
    absent = generate("-p", PROMPT, "--prompt-cache", path, "--prompt-cache-ro")
    assert "does not exist" in absent.err
    assert not path.exists()
    generate("-p", PROMPT, "--prompt-cache", path)
    stored, out = path.read_bytes(), tmp_path / "out"
    for flags in (("--prompt-cache-ro", "--prompt-cache-all"), ("--prompt-cache-out", out)):
        assert generate("-p", LONGER, "--json", "--prompt-cache", path, *flags).record[
            "cached_tokens"
        ]
        assert path.read_bytes() == stored
    assert PromptCache(out).describe()["text"] == "<s>" + LONGER


def test_with_no_prompt_the_stored_text_is_shown_and_continued(cli, generate, path, tiny):
    generate("-p", PROMPT, "-n", 0, "--temp", 1.5, "--prompt-cache", path)
    resumed = cli("generate", "-m", tiny(), *SHAPE, "-n", 8, "--prompt-cache", path)
    assert resumed.out == generate("-p", PROMPT, "--temp", 1.5).out


@pytest.mark.parametrize("prompt", [PROMPT, "~" * 50], ids=["plain", "across a shift"])
def test_20_tokens_and_20_more_in_a_new_process_equal_40(generate, path, tiny, prompt):
    flags = ("-p", prompt, "--json", "--context-shift", "--keep", 4, "--discard", 0.25)
    whole = generate(*flags, "-n", 40).record
    first = generate(*flags, "-n", 20, "--prompt-cache", path, "--prompt-cache-all").record
    child = in_new_process(
        "generate", "-m", tiny(), *SHAPE, "-n", 20, "--json", "--prompt-cache", path
    )
    second = json.loads(child.stdout)
    assert [a + b for a, b in zip(exact(first)[:3], exact(second)[:3], strict=True)] == exact(
        whole
    )[:3]
    assert second["timings"]["prompt_n"] == 1


def test_shifted_cells_are_not_offered_as_a_prefix(load, path):
    prompt, options = random_tokens(60), {"max_tokens": 10, "seed": 1, "ignore_eos": True}
    cache = PromptCache(path, save_all=True)
    load().generate(prompt, prompt_cache=cache, context_shift=True, keep=4, **options)
    kept = prompt[:4] + prompt[34:]  # the tokens of the stored cells
    [cached] = load().generate(kept, prompt_cache=cache, **options)
    assert (outcome(cached), cached.cached_tokens) == (
        outcome(*load().generate(kept, **options)),
        4,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mirostat": 2, "mirostat_tau": 3.0},
        {"dry_multiplier": 3.0, "dry_allowed_length": 1, "repeat_penalty": 1.3, "top_k": 3},
        {"grammar": 'root ::= ([a-c] [0-9] "-")+'},
        {"regex": "[🚲-🚴]+"},
        {"regex": "aENENxEEND and on", "stop": "END"},
    ],
    ids=["mirostat", "dry", "grammar", "split character", "held-back stop"],
)
def test_a_text_made_one_token_a_run_equals_one_run(load, path, options):
    options = {"seed": 3, "ignore_eos": True, **options}
    [whole] = load().generate(PROMPT, max_tokens=12, **options)
    cache = PromptCache(path, save_all=True)
    parts = load().generate(PROMPT, max_tokens=1, prompt_cache=cache, **options)
    for _ in whole.tokens[1:]:
        parts += load().generate(None, max_tokens=1, prompt_cache=cache)
    assert [(*x.tokens, *x.logprobs) for x in parts] == [
        *zip(whole.tokens, whole.logprobs, strict=True)
    ]
    # A text that ends for good lets go of its last incomplete character.
    assert "".join(x.text for x in parts).rstrip("\ufffd") == whole.text.rstrip("\ufffd")
    assert parts[-1].finish_reason == whole.finish_reason


def test_a_stream_cut_short_saves_a_text_that_goes_on_exactly(load, path):
    options = {"max_tokens": 40, "seed": 3, "ignore_eos": True}
    [whole] = load().generate(PROMPT, **options)
    with load().stream(PROMPT, prompt_cache=PromptCache(path, save_all=True), **options) as stream:
        seen = [next(stream).token for _ in range(5)]
    made = PromptCache(path).describe()["tokens"] - whole.prompt_tokens
    [rest] = load().generate(None, max_tokens=40 - made, prompt_cache=path)
    assert len(seen) <= made < 40
    assert rest.tokens == whole.tokens[made:]
