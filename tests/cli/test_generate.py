import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

from jaxllm.options import LLAMA_CPP_DEFAULTS
from tests.cli.conftest import PROMPT, exact

PRESETS = sorted(Path(__file__).parents[2].glob("configs/samplers/*.toml"))


def test_streamed_text_equals_the_json_text(generate):
    text = generate("-p", PROMPT, "--json").record["text"]
    streamed = generate("-p", PROMPT)
    assert streamed.out == PROMPT + text
    assert "8 generated" in streamed.err
    assert generate("-p", PROMPT, "--no-display-prompt").out == text


def test_json_has_the_library_result_in_full(generate, load):
    record = generate("-p", PROMPT, "--json", "--top-logprobs", 2).record
    [out] = load().generate(PROMPT, max_tokens=8, seed=7, ignore_eos=True, **LLAMA_CPP_DEFAULTS)
    for name in ("text", "tokens", "logprobs", "finish_reason", "prompt_tokens", "fingerprint"):
        assert record[name] == getattr(out, name)
    assert np.float32(record["logprobs"]).tolist() == record["logprobs"]
    assert (record["seed"], record["cached_tokens"], record["timings"]["predicted_n"]) == (7, 0, 8)
    assert [len(top) for top in record["top_logprobs"]] == [2] * 8


def test_a_drawn_seed_is_reported_and_replays(generate):
    drawn = generate("-p", PROMPT, "--json", "-s", -1).record
    assert exact(generate("-p", PROMPT, "--json", "-s", drawn["seed"]).record) == exact(drawn)


def test_chat_wraps_the_prompt_and_does_not_echo_it(generate):
    turns = r"<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    raw = generate("-p", turns, "--json").record
    assert exact(generate("-p", "hi", "--chat", "--json").record) == exact(raw)
    assert generate("-p", "hi", "--chat").out == raw["text"]
    raw = generate("-p", r"<|im_start|>system\nso<|im_end|>\n" + turns, "--json").record
    assert exact(generate("-p", "hi", "-sys", "so", "--json").record) == exact(raw)


def test_a_stop_string_is_never_printed(generate):
    forced = ("-p", PROMPT, "--regex", "go END and on", "-n", 20, "-r", "x", "--stop", "END")
    assert generate(*forced).out == PROMPT + "go "
    record = generate(*forced, "--json").record
    assert (record["finish_reason"], record["stop_string"]) == ("stop", "END")


def test_a_prompt_file_loses_one_final_newline(generate, tmp_path):
    (tmp_path / "prompt").write_bytes(b"\xef\xbb\xbfa\\n\r\nb\r\n\r\n")
    assert generate("-f", tmp_path / "prompt").out == generate("-p", r"a\\n\nb\n").out


def test_a_full_context_ends_the_text_unless_it_may_shift(generate):
    ended = generate("-p", PROMPT, "--json", "-n", 70).record
    assert (ended["finish_reason"], ended["prompt_tokens"] + len(ended["tokens"])) == ("length", 65)
    shifted = generate("-p", PROMPT, "--json", "-n", 70, "--context-shift").record["tokens"]
    assert (len(shifted), shifted[: len(ended["tokens"])]) == (70, ended["tokens"])


def test_many_prompts_come_in_input_order_and_equal_their_solo_runs(generate, lines, load):
    path = lines(
        {"prompt": PROMPT, "max_tokens": 12},
        {"prompt": "the weather", "max_tokens": 1, "seed": 3},
        "",
        {"prompt": load().tokenizer.encode("It is"), "temperature": 0},
        {"prompt": "hi", "chat": True},
    )
    solo = [
        generate("--json", *flags).record
        for flags in (
            ("-p", PROMPT, "-n", 12),
            ("-p", "the weather", "-n", 1, "-s", 3),
            ("-p", "It is", "--temp", 0),
            ("-p", "hi", "--chat"),
        )
    ]
    together = generate("--prompts", path, "--json").records
    assert list(map(exact, together)) == list(map(exact, solo))
    assert generate("--prompts", path).out == "".join(x["text"] + "\n" for x in solo)


def test_each_sample_replays_alone(generate):
    first, second = generate("-p", PROMPT, "--json", "--samples", 2).records
    assert first["tokens"] != second["tokens"]
    assert exact(generate("-p", PROMPT, "--json", "--sample", 1).record) == exact(second)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a",}', "not JSON"),
        ('"a"', "JSON object"),
        ('{"prompt": "a", "Prompt": "b"}', "twice"),
        ('{"prompt": "\\ud800"}', "not valid Unicode"),
        ({"seed": 1}, "prompt is missing"),
        ({"prompt": "a", "max_tokens": "3"}, "max_tokens must be a whole number"),
        ('{"prompt": "a", "temperature": NaN}', "temperature must be"),
        ({"prompt": [5, 320]}, "token id"),
        ({"prompt": [5] * 65}, "context of 64"),
        ({"prompt": "a", "temprature": 1}, "did you mean 'temperature'"),
        ({"prompt": "a", "grammar": "root ::= ("}, "grammar"),
    ],
)
def test_a_bad_line_is_named_before_any_work(generate, lines, line, cause):
    result = generate("--prompts", lines({"prompt": PROMPT}, "", line))
    assert "prompts.jsonl, line 3: " in result.error
    assert cause in result.error
    assert result.out == ""


def test_a_failing_request_does_not_disturb_the_others(generate, lines, load):
    [only] = load().tokenizer.encode("~", add_special=False)
    stuck = {"prompt": "a", "regex": "~+", "logit_bias": [[only, False]]}
    result = generate("--prompts", lines({"prompt": PROMPT}, stuck, {"prompt": PROMPT}), "--json")
    before, failed, after = map(json.loads, result.out.splitlines())
    assert exact(before) == exact(after) == exact(generate("-p", PROMPT, "--json").record)
    assert failed["finish_reason"] == "error"
    assert f"line 2: {failed['error']}" in result.err
    assert "1 of 3 completions failed" in result.error


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_preset_is_in_force_and_flags_override_it(generate, preset):
    record = generate("-p", PROMPT, "--json", "-n", 0, "--preset", preset, "--temp", 0.5).record
    wanted = tomllib.loads(preset.read_text()) | {"temperature": 0.5}
    assert {name: record["sampler"][name] for name in wanted} == wanted


def test_every_sampler_flag_reaches_the_sampler(generate):
    numbers = {
        "--temp": ("temperature", 0.7),
        "--top-k": ("top_k", 0),
        "--top-p": ("top_p", 0.9),
        "--min-p": ("min_p", 0.02),
        "--typical": ("typical_p", 0.8),
        "--top-nsigma": ("top_n_sigma", 2.5),
        "--min-keep": ("min_keep", 3),
        "--repeat-last-n": ("repeat_last_n", -1),
        "--repeat-penalty": ("repeat_penalty", 1.1),
        "--presence-penalty": ("presence_penalty", 0.2),
        "--frequency-penalty": ("frequency_penalty", -0.3),
        "--dry-multiplier": ("dry_multiplier", 0.6),
        "--dry-base": ("dry_base", 1.5),
        "--dry-allowed-length": ("dry_allowed_length", 4),
        "--dry-penalty-last-n": ("dry_penalty_last_n", 32),
        "--xtc-probability": ("xtc_probability", 0.4),
        "--xtc-threshold": ("xtc_threshold", 0.15),
        "--dynatemp-range": ("dynatemp_range", 0.25),
        "--dynatemp-exp": ("dynatemp_exponent", 1.25),
        "--mirostat": ("mirostat", 2),
        "--mirostat-lr": ("mirostat_eta", 0.05),
        "--mirostat-ent": ("mirostat_tau", 3.5),
    }
    flags = [word for flag, (_, value) in numbers.items() for word in (flag, value)]
    flags += ["--samplers", "kt", "-l", "9+1.5", "-l", "10-inf", "--dry-sequence-breaker", r"\t"]
    assert generate("-p", PROMPT, "--json", "-n", 0, *flags).record["sampler"] == {
        **dict(numbers.values()),
        "samplers": ["top_k", "temperature"],
        "logit_bias": [[9, 1.5], [10, False]],
        "dry_sequence_breakers": ["\t"],
        "ignore_eos": True,
    }
