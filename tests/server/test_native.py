"""llama.cpp's routes."""

import pytest

from jaxllm.options import LLAMA_CPP_DEFAULTS
from tests.server.conftest import CELLS, CONTEXT, ENDLESS, SLOTS
from tests.support import random_tokens

PROMPT = "Once upon a time"
SAMPLERS = [
    {},
    {"mirostat": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.2},
    {"samplers": ["temperature", "typ_p", "xtc"], "typical_p": 0.7, "xtc_probability": 0.5},
    {"dry_multiplier": 2.0, "dry_sequence_breakers": ["a"], "repeat_penalty": 1.3},
    {"dynatemp_range": 0.5, "top_n_sigma": 1.0, "logit_bias": [["a", 2.0], [70, False]]},
    {"grammar": "root ::= [🚲-🚴]{2}"},
    {"json_schema": {"enum": ["yes", "no"]}},
]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_completion_equals_the_library(server, llm, sampler):
    request = {"prompt": PROMPT, "n_predict": 12, "seed": 5, **sampler}
    [solo] = llm.generate([request], **LLAMA_CPP_DEFAULTS)
    whole = server.ask("/completion", **request, return_tokens=True, n_probs=3, unknown_field=1)
    assert (whole["content"], whole["tokens"]) == (solo.text, solo.tokens)
    assert [x["logprob"] for x in whole["completion_probabilities"]] == solo.logprobs
    assert whole["stop_type"] == {"length": "limit", "stop": "eos"}[solo.finish_reason]
    assert whole["generation_settings"].items() >= solo.sampler.items()
    assert whole["tokens_cached"] == solo.prompt_tokens + len(solo.tokens) - 1

    *pieces, last = server.all_events("/completion", **request)
    assert "".join(piece["content"] for piece in pieces) == solo.text
    assert [piece["tokens"] for piece in pieces] == [[token] for token in solo.tokens]
    assert not any(piece["stop"] for piece in pieces)
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", len(solo.tokens))


def test_prompt_forms_and_stop_words(server):
    def read(prompt):
        return server.ask("/completion", prompt=prompt, n_predict=0, grammar="")

    assert (
        read(["Once", *server.ask("/tokenize", content=" up")["tokens"], "on"])["prompt"]
        == "<s>Once upon"
    )
    assert read([2, "user"])["prompt"] == "<|im_start|>user"
    assert [reply["prompt"] for reply in read(["a", [2]])] == ["<s>a", "<|im_start|>"]
    reply = server.ask("/completion", prompt="a", grammar='root ::= "go END!"', stop=["END"])
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("go ", "word", "END")


@pytest.mark.parametrize(("dropped", "share"), [(0, 0.5), (128, 0.128)])
def test_context_shift(server, llm, dropped, share):
    request = {"prompt": random_tokens(CONTEXT - 4), "seed": 1, "ignore_eos": True, "n_predict": 20}
    plain = server.ask("/completion", **request)
    assert (plain["tokens_predicted"], plain["truncated"]) == (5, False)

    request |= {"context_shift": True, "n_keep": 24}
    reply = server.ask("/completion", **request, n_discard=dropped, n_probs=1)
    [solo] = llm.generate([request], discard=share, **LLAMA_CPP_DEFAULTS)
    assert [x["logprob"] for x in reply["completion_probabilities"]] == solo.logprobs
    assert reply["truncated"]
    assert reply["tokens_cached"] == CONTEXT + 15 - (dropped or 500)
    shifted = [x["tokens"] for x in server.cells()["sequences"] if x["true_prefix"] == 24]
    assert reply["tokens_cached"] in shifted


def test_tokenize_and_back(server, llm):
    text = "a 🚲<|im_end|>"
    tokens = server.ask("/tokenize", content=text)["tokens"]
    assert tokens == llm.tokenizer.encode(text, add_special=False)
    assert server.ask("/tokenize", content=text, add_special=True)["tokens"] == [0, *tokens]
    assert 3 not in server.ask("/tokenize", content=text, parse_special=False)["tokens"]
    assert server.ask("/detokenize", tokens=tokens) == {"content": text}
    pieces = server.ask("/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [x["piece"] for x in pieces] == ["a", [0xC3], [0xA9]]
    assert server.ask("/tokenize", content="") == {"tokens": []}


def test_props_and_metrics(server, llm):
    props = server.get("/props").json()
    assert (props["total_slots"], props["eos_token"]) == (SLOTS, "</s>")
    assert props["default_generation_settings"]["params"].items() >= LLAMA_CPP_DEFAULTS.items()
    assert props["system_fingerprint"].startswith(llm.fingerprint)

    names = ("llamacpp:prompt_tokens", "jaxllm:prompt_tokens_cached", "llamacpp:tokens_predicted")
    before = [server.metric(f"{name}_total") for name in names]
    for _ in range(2):
        server.ask("/completion", prompt=[319] * 9, n_predict=3, ignore_eos=True)
    after = [server.metric(f"{name}_total") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [10, 8, 6]
    assert server.metric("llamacpp:kv_cache_usage_ratio") == pytest.approx(
        server.cells()["used"] / CELLS
    )


def test_the_cell_map_shows_shared_cells(server):
    server.ask("/completion", prompt=random_tokens(30, 11), n_predict=3, n=2, ignore_eos=True)
    picture = server.cells()
    rows = [
        [cell for first, count in sequence["runs"] for cell in range(first, first + count)]
        for sequence in picture["sequences"]
    ]
    assert list(map(len, rows)) == [sequence["tokens"] for sequence in picture["sequences"]]
    assert len({cell for row in rows for cell in row}) == picture["used"] < sum(map(len, rows))


def test_a_slot_is_saved_erased_and_restored(server, llm, slot_folder):
    prompt = random_tokens(40, 21)
    request = {"prompt": prompt, "n_predict": 5, "seed": 1, "ignore_eos": True}

    def act(slot, action):
        return server.ask(f"/slots/{slot}?action={action}", filename="story.bin")

    def run(slot):
        reply = server.ask("/completion", **request, id_slot=slot)
        assert reply["id_slot"] == slot
        return reply["content"], reply["timings"]["cache_n"]

    text, _ = run(1)
    saved = act(1, "save")
    assert (saved["n_saved"], saved["n_written"]) == (
        44,
        (slot_folder / "story.bin").stat().st_size,
    )
    assert act(1, "erase") == {"id_slot": 1, "n_erased": 44}
    assert "empty" in server.refusal("/slots/1?action=save", filename="x")["message"]
    assert run(1) == (text, 0)
    act(1, "erase")
    evaluated = server.metric("llamacpp:prompt_tokens_total")
    assert act(0, "restore")["n_restored"] == 44
    assert server.metric("llamacpp:prompt_tokens_total") == evaluated + 1
    assert run(0) == (text, 39)
    [from_file] = llm.generate([prompt], max_tokens=1, prompt_cache=slot_folder / "story.bin")
    assert from_file.cached_tokens == 39


def test_slots_show_who_is_running(server):
    with server.events("/completion", **ENDLESS, temperature=0.25) as events:
        slot = next(events)["id_slot"]
        [busy] = [x for x in server.get("/slots").json() if x["is_processing"]]
        assert (busy["id"], busy["params"]["temperature"]) == (slot, 0.25)
    server.wait_until_idle()
    assert not any(x["is_processing"] for x in server.get("/slots").json())


def test_slot_files_stay_in_their_folder(server, slot_folder, tmp_path):
    server.ask("/completion", prompt="a", n_predict=2, id_slot=0)
    (slot_folder / "link").symlink_to(tmp_path / "outside")
    (slot_folder / "notes.txt").write_text("mine")
    (slot_folder / "folder").mkdir()
    names = ["../x", str(tmp_path / "x"), "a/b", "a\\b", "..", ".x", "", "a\0", "a\n", "x" * 300, 1]
    for name in [*names, "link", "notes.txt", "folder"]:
        for action in "save", "restore":
            error = server.refusal(f"/slots/0?action={action}", filename=name)
            assert error["param"] == "filename"
            assert str(slot_folder) not in error["message"]
    assert server.refusal("/slots/0?action=restore", filename="absent")["param"] == "filename"
    assert server.refusal(f"/slots/{SLOTS}?action=erase")["param"] == "id_slot"
    assert server.refusal("/slots/0?action=copy")["param"] == "action"
    assert not list(tmp_path.iterdir())
    assert (slot_folder / "notes.txt").read_text() == "mine"


def test_long_text_is_tokenized_as_short_text_is(llm, monkeypatch):
    text = "<s>The river 🚲 wrote<|im_end|>\n\n letters. " * 200
    ways = [{}, {"add_special": False}, {"parse_special": False}]
    long = [llm.tokenizer.encode(text, **way) for way in ways]
    monkeypatch.setattr("jaxllm.text.tokenizer._LONG_TEXT", len(text) + 1)
    assert long == [llm.tokenizer.encode(text, **way) for way in ways]
