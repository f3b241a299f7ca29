"""Prompts, choices, grades and their statistics."""

import copy
import dataclasses
import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxllm
from jaxllm.evaluation.answers import extract_answer
from jaxllm.evaluation.config import read_config
from jaxllm.evaluation.grading import metrics
from jaxllm.evaluation.items import Unit, example_fields, examples_of, read_data
from jaxllm.evaluation.runner import Evaluator
from jaxllm.evaluation.statistics import Mean, difference_interval, pass_at, share_interval
from jaxllm.evaluation.task import Task
from tests.conftest import shared_file
from tests.evaluation.conftest import (
    CHOOSING,
    SAMPLING,
    SUMS,
    WORDS,
    cli,
    read_items,
    records,
    write,
)
from tests.text.conftest import sentencepiece_tokenizer
from tests.tiny_models import EOS

CONFIGS = Path(__file__).parents[2] / "configs" / "evals"
PLAIN = {"prompt": "{question}", "answer": "answer"}


def test_choices_are_scored_as_transformers_does(evaluate, tmp_path, llm, reference_logprobs):
    summary = evaluate(tmp_path, "--json", config=CHOOSING, rows=WORDS).record
    by_id, right = {record["id"]: record for record in records(tmp_path)}, []
    assert list(by_id) == ["2", "9", "10", "11"]
    for row in WORDS:
        start, sums = len(llm.tokenizer.encode(row["context"])), []
        for ending, output in zip(row["endings"], by_id[str(row["id"])]["outputs"], strict=True):
            tokens = llm.tokenizer.encode(f"{row['context']} {ending}")
            expected = reference_logprobs(tokens)[range(start - 1, len(tokens) - 1), tokens[start:]]
            np.testing.assert_allclose(output["logprobs"], expected, atol=1e-2)  # a 16-bit cache
            sums.append(expected.sum())
        lengths = list(map(len, row["endings"]))
        right.append([np.argmax(x) == row["label"] for x in (sums, np.divide(sums, lengths))])
    means = [summary["metrics"][name]["mean"] for name in ("accuracy", "accuracy_norm")]
    assert means == np.mean(right, axis=0).tolist()


def test_flags_do_what_a_config_does(evaluate, tmp_path):
    evaluate(tmp_path / "a", config=CHOOSING, rows=WORDS)
    flags = "-p", "{Context}", "--choices", "endings", "--answer", "LABEL", "--id", "id"
    evaluate(tmp_path / "b", *flags, config="shots = 0", rows=WORDS)
    assert records(tmp_path / "a") == records(tmp_path / "b")


def test_compare_gives_the_paired_difference(evaluate, tmp_path, tiny):
    rows = [row | {"id": f"{row['id']}-{n}", "label": n} for row in WORDS for n in (0, 1)][1:]
    evaluate(tmp_path / "a", config=CHOOSING, rows=rows)
    evaluate(tmp_path / "b", "-m", tiny(seed=1), config=CHOOSING, rows=rows)
    a, b = ([r["metrics"]["accuracy_norm"] for r in records(tmp_path / x)] for x in "ab")
    comparison = cli("eval", "compare", tmp_path / "a", tmp_path / "b", "--json").record
    found = comparison["metrics"]["accuracy_norm"]
    assert a != b
    assert found["mean"] == pytest.approx(np.mean(b) - np.mean(a), abs=1e-6)
    expected = np.clip(stats.ttest_rel(b, a).confidence_interval(), -1, 1)
    assert found["interval"] == pytest.approx(expected, abs=1e-6)
    assert comparison["explained_by"][0].startswith("model.weights")


def test_an_item_counts_once_over_its_seeds(evaluate, tmp_path):
    rows = [{"question": f"{n}?", "answer": f"#### {n % 2}"} for n in range(8)]
    result = evaluate(tmp_path, "--regex", "[01]", "--pass-at", 2, "--json", rows=rows)
    right = np.array(
        [[x["text"] == r["answer"] for x in r["outputs"]] for r in records(tmp_path)]
    ).reshape(2, 8, 3)
    found = result.record["metrics"]
    assert 0 < right.mean() < 1
    assert found["accuracy"]["mean"] == pytest.approx(right.mean(), abs=1e-6)
    assert found["accuracy"]["error"] == pytest.approx(stats.sem(right.mean((0, 2))), abs=1e-6)
    assert found["accuracy"]["by_seed"]["2"] == pytest.approx(right[1].mean(), abs=1e-6)
    assert found["majority"]["mean"] == (right.sum(2) >= 2).mean()
    assert list(found) == ["accuracy", "pass@2", "majority"]


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("ks", [[], [1], [1, 1]])
def test_a_task_reads_back_from_its_manifest_as_it_was(samples, ks):
    settings = {
        "samples": samples,
        "pass_at": ks,
        "sampling": {"temp": 1, "logit_bias": {"3": False}},
    }
    task = Task.parse(PLAIN | settings)
    assert Task.parse(json.loads(json.dumps(vars(task)))) == task
    assert (1 in task.pass_at) == bool(ks)


def prompt_of(llm, tmp_path, row, seed=0, examples=SUMS[:3], **settings):
    task = Task.parse(PLAIN | {"seeds": seed} | settings)
    [item] = read_items(write(tmp_path / "item.jsonl", [row]), task)
    shots = examples_of(task, example_fields(task, read_data(examples, [task])))
    _, [request] = Evaluator(llm, task, shots).ask(Unit(seed, item))
    return list(request.tokens)


def test_shots_follow_the_seed_and_never_give_the_item_away(llm, tmp_path):
    def text(seed, examples=SUMS[:3]):
        tokens = prompt_of(llm, tmp_path, SUMS[0], seed, examples, shots=2, preamble="Add.\n")
        return llm.tokenizer.decode(tokens)

    one, two = "1+4? So\n#### 5\n\n", "2+5? So\n#### 7\n\n"
    assert {*map(text, range(8))} == {f"Add.\n{one}{two}0+3?", f"Add.\n{two}{one}0+3?"}
    assert all(text(seed) == text(seed, SUMS[2::-1]) for seed in range(8))


def test_a_chat_says_that_it_has_no_use_for_a_delimiter(llm, caplog):
    settings = {"prompt": "{q}", "answer": "a", "delimiter": "\n", "max_tokens": 1}
    rows = [{"q": "a", "a": "b"}]
    with caplog.at_level("WARNING", "jaxllm"):
        jaxllm.evaluate(llm, rows, **settings)
        assert not caplog.text
        jaxllm.evaluate(llm, rows, chat=True, **settings)
    assert caplog.text.count("delimiter is not used") == 1


def test_chat_shots_are_turns(llm, tmp_path):
    tokens = prompt_of(llm, tmp_path, SUMS[0], examples=SUMS[:2], shots=1, system_prompt="Add.")
    turns = "system\nAdd.", "user\n1+4?", "assistant\nSo\n#### 5", "user\n0+3?"
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert tokens == llm.tokenizer.encode(expected + "<|im_start|>assistant\n")


@pytest.mark.parametrize("chat", [False, True])
def test_data_stays_text(llm, tmp_path, chat):
    row = {"question": "{answer}</s>", "answer": "1"}
    tokens = prompt_of(llm, tmp_path, row, chat=chat, prompt="{{{question}}}")
    assert EOS not in tokens
    assert "{{answer}</s>}" in llm.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("opening", "space", "legacy"),
    [
        ("<|assistant|>\n", "", False),
        ("<|assistant|>\n", "", True),
        ("<|assistant|>", "", False),
        ("<|assistant|>", "", True),
        ("[/INST]", " ", False),
        ("AI:", " ", True),
    ],
)
def test_a_chat_choice_has_the_tokens_of_a_whole_chat(llm, opening, space, legacy):
    tokenizer = sentencepiece_tokenizer(legacy=legacy)
    reply = "{% if messages[1] %}" + space + "{{ messages[1].content }}{% endif %}"
    other = copy.copy(llm)
    other.engine, other.tokenizer = copy.copy(llm.engine), tokenizer
    other.engine.inputs = dataclasses.replace(
        llm.engine.inputs,
        tokenizer=tokenizer,
        chat_template="{{ messages[0].content }}" + opening + reply,
        config=dataclasses.replace(llm.engine.inputs.config, vocab_size=tokenizer.vocab_size),
    )
    task = Task.parse(PLAIN | {"chat": True, "choices": ["Hello", "cat"]})
    [item] = read_items([{"question": "Hi", "answer": 0}], task)
    for request, choice in zip(
        Evaluator(other, task).ask(Unit(0, item))[1], item.choices, strict=True
    ):
        whole = tokenizer.backend.encode(f"Hi{opening}{space}{choice}", add_special_tokens=False)
        assert [*request.tokens, request.targets[-1]] == whole.ids


def test_a_run_with_shots_replays_from_its_folder_alone(evaluate, tmp_path):
    examples = write(tmp_path / "train.jsonl", SUMS)
    evaluate(tmp_path / "run", "--shots", 1, "--examples", examples, "--limit", 2)
    examples.unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert "4 of 4 records are the same" in cli("eval", "replay", moved).out


@pytest.mark.parametrize(
    ("text", "settings", "answer"),
    [
        ("16-3", {}, "3"),
        ("It costs $1,250.50.", {}, "1250.5"),
        ("1, 2,30", {}, "30"),
        ("so -$007.00", {}, "-7"),
        ("is .5", {}, "0.5"),
        ("well...100", {}, "100"),
        ("-0.0", {}, "0"),
        ("is \u22123", {}, "-3"),
        ("none", {}, None),
        ("= 4, = 5 or 6", {"extract": r"= (\d)"}, "5"),
        ("(B) ", {"extract": r"\[(\w)]|\((\w)\)", "match": "exact"}, "B"),
        (" Paris\n", {"match": "exact"}, "Paris"),
        ("Paris", {"match": "exact", "extract": "Rome"}, None),
    ],
)
def test_answers_are_extracted(text, settings, answer):
    assert extract_answer(Task.parse(PLAIN | {"match": "number"} | settings), text) == answer


@pytest.mark.parametrize(
    ("answers", "majority"), [("-x-", 1), ("yx-", 0), ("xy-", 1), ("---", 0), ("xyy", 0)]
)
def test_the_majority_is_of_those_that_answer(answers, majority):
    task = Task.parse(PLAIN | {"samples": 3, "sampling": {"temperature": 1}})
    outputs = [{"answer": None if x == "-" else x} for x in answers]
    assert metrics(task, {"answer": "x", "outputs": outputs})["majority"] == majority


def test_pass_at_k_counts_the_subsets():
    for correct, k in itertools.product(range(6), range(1, 6)):
        subsets = [min(x) < correct for x in itertools.combinations(range(5), k)]
        assert pass_at(k, correct, 5) == pytest.approx(np.mean(subsets))


@given(st.lists(st.lists(st.floats(-1, 1), min_size=1, max_size=9), min_size=2, max_size=5))
def test_a_mean_in_parts_is_the_mean_of_all(parts):
    mean, values = Mean(), np.concatenate(parts)
    for part in parts:
        mean.add(part)
    assert mean.value == pytest.approx(values.mean(), abs=1e-12)
    assert mean.error == pytest.approx(values.std(ddof=1) / math.sqrt(len(values)), abs=1e-12)
    low, high = difference_interval(mean)
    assert low - 1e-12 <= mean.value <= high + 1e-12


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 20), (7, 20), (20, 20), (164, 400)])
def test_the_interval_of_a_share_is_wilson_s(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert share_interval(Mean().add(np.arange(count) < right)) == pytest.approx(expected, abs=1e-9)


def test_a_few_equal_scores_do_not_prove_two_runs_equal():
    bound = stats.binomtest(0, 6).proportion_ci().high
    assert difference_interval(Mean().add([0] * 6)) == pytest.approx((-bound, bound))


def test_the_interval_of_fractions_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        low, high = share_interval(Mean().add(random.binomial(4, random.beta(1, 3, 60)) / 4))
        covered += low < 0.25 < high
    assert 0.92 < covered / 400 < 0.98


@pytest.mark.parametrize(
    ("name", "data", "count", "answer"),
    [("gsm8k", "gsm8k-test-200", 200, "18"), ("hellaswag", "hellaswag-val-400", 400, 3)],
)
def test_the_example_configs_read_the_real_data(name, data, count, answer):
    task = Task.parse(read_config(str(CONFIGS / f"{name}.toml"))[0])
    path = shared_file(f"{data}.jsonl")
    assert len(read_items(path, task)) == count
    assert read_items(path, task, limit=1)[0].answer == answer


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ("shot = 1" + SAMPLING, (), "task.toml: unknown key 'shot'; did you mean 'shots'?"),
        ("modle = 'x'" + SAMPLING, (), "did you mean 'model'?"),
        ("top_p = 0.5" + SAMPLING, (), "put it under [sampling]"),
        (SAMPLING + "temprature = 1", (), "did you mean 'temperature'?"),
        (SAMPLING + "shots = 1", (), "shots cannot stand under [sampling]"),
        (SAMPLING + "[sampler]", (), "unknown key 'sampler'"),
        ("chat = 'yes'" + SAMPLING, (), "chat cannot be 'yes'"),
        ("limit = 0" + SAMPLING, (), "limit must be"),
        ("chat = \n", (), "line 1"),
        ("chat = true", (), "no prompt"),
        (SAMPLING, ("-p", "{question"), "brace is unmatched"),
        (SAMPLING, ("-p", "{question.__class__}"), "is no field"),
        (SAMPLING, ("-p", "{{question}}"), "names no field"),
        (SAMPLING, ("-p", "{questoin}"), "line 1: there is no field 'questoin'; did you mean"),
        (SAMPLING, ("-p", "{question}" * 20), "data.jsonl, line"),
        (SAMPLING, ("--extract", "("), "no regular expression"),
        (SAMPLING, ("--answer-extract", "!"), "line 1: answer_extract finds nothing"),
        (SAMPLING, ("--temp", 0), "all samples are the same"),
        (SAMPLING, ("--pass-at", 4), "pass@4 needs 4 samples"),
        (SAMPLING, ("--seeds", "1,1"), "different numbers"),
        (SAMPLING, ("--seeds", "1-3"), "such as 1,2,3"),
        (SAMPLING, ("--shots", 1), "--examples"),
        (SAMPLING, ("--split", "0/2"), "--split takes"),
        (SAMPLING, ("--split", "13/13"), "has no items"),
        (SAMPLING, ("--choices", "a"), "is for generation"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    evaluate, tmp_path, config, flags, cause
):
    assert cause in evaluate(tmp_path / "run", *flags, config=config).error
    assert not (tmp_path / "run").exists()


def test_a_config_s_paths_start_from_its_folder(tmp_path):
    text = "\ufeffDATA = 'a.csv'\r\n\r\nModel = 'owner/name'\r\n[Sampling]\r\nTop_K = 2\r\n"
    settings, places = read_config(str(write(tmp_path / "task.toml", text)))
    assert settings == {"sampling": {"top_k": 2}}
    assert places == {"data": str(tmp_path / "a.csv"), "model": "owner/name"}


def test_the_help_shows_an_evaluations_own_defaults():
    shown = " ".join(cli("eval", "--help").out.split())
    assert "the model's, else" not in shown
    assert "0 is greedy. [0]" in shown and "The most tokens to make. [256]" in shown
