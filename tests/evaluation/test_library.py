"""`jaxllm.evaluate`, scorers and sweeps."""

import gc
import itertools
import json
from unittest import mock

import numpy as np
import pytest

import jaxllm
from jaxllm import InputError
from jaxllm.evaluation.statistics import best_of
from tests.adapters.conftest import save_adapter
from tests.evaluation.conftest import SETTINGS, SUMS, WORDS, cli, contents, records, write
from tests.scripted import THINKING, scripted

SCORER = """
def long(text, row):
    return {"length": len(text) + 0 * len(row["Question"]), "spaced": " " in text}
"""


def results(run):
    return (run.path / "results.jsonl").read_bytes()


def test_the_library_writes_the_command_s_bytes(llm, sampled, tmp_path):
    with mock.patch.object(llm, "defaults", {"stop_token_ids": [19]}):
        for rows in SUMS, iter(SUMS), write(tmp_path / "data.jsonl", SUMS):
            run = jaxllm.evaluate(llm, rows, **SETTINGS)
            assert results(run) == (sampled / "results.jsonl").read_bytes()
    assert run.summary == json.loads((sampled / "summary.json").read_text())
    assert run.replay(llm, seed=1) == []
    saved, temporary = run.save(tmp_path / "kept run"), run.path
    del run
    gc.collect()
    assert not temporary.exists()
    assert saved.replay_command == f"jaxllm eval replay '{tmp_path}/kept run'"
    assert "6 of 6 records are the same" in cli("eval", "replay", saved.path, "-s", 2).out


@pytest.mark.sweep
def test_data_frames_and_datasets_are_the_same_rows(llm, sampled, tmp_path):
    import datasets
    import pandas as pd

    frame, dataset = pd.DataFrame(SUMS).assign(note=np.nan), datasets.Dataset.from_list(SUMS)
    for rows in frame, frame.set_index("question"), dataset, dataset[:]:
        assert results(jaxllm.evaluate(llm, rows, **SETTINGS)) == results(jaxllm.Run(sampled))
    with pytest.raises(InputError, match="one split, out of test"):
        jaxllm.evaluate(llm, datasets.DatasetDict(test=dataset), **SETTINGS)

    frame = datasets.Dataset.from_list(WORDS).to_pandas()  # with arrays in its cells
    frame.to_csv(tmp_path / "words.csv")
    task = {"prompt": "{context}", "choices": "endings", "answer": "label"}
    runs = [jaxllm.evaluate(llm, rows, **task) for rows in (WORDS, frame, tmp_path / "words.csv")]
    assert len({*map(results, runs)}) == 1
    table = runs[0].to_pandas()
    assert ((table.output == table.expected) == table.score).all() and len(table) == 4


def test_to_pandas_has_a_flat_row_for_each_sample(llm):
    rows = [row | {"meta": {"topic": f"t{n % 2}"}} for n, row in enumerate(SUMS)]
    run = jaxllm.evaluate(llm, rows, **SETTINGS)
    table = run.to_pandas()
    assert list(table.output) == [x["text"] for r in records(run.path) for x in r["outputs"]]
    assert list(table.prompt) == [f"Q: {x}\nA:" for x in table.question]
    assert list(table["data.answer"]) == [f"So\n#### {x}" for x in table.expected]
    assert table.groupby("meta.topic").size().to_dict() == {"t0": 18, "t1": 18}
    assert table.score.mean() == pytest.approx(run.score, abs=1e-6)


def test_a_scorer_grades_alike_from_python_and_from_a_file(llm, evaluate, tmp_path):
    path = write(tmp_path / "mine.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()" + SCORER)
    exec(SCORER, functions := {})
    run = jaxllm.evaluate(llm, SUMS, scorer=functions["long"], **SETTINGS)
    assert "length (not in %)" in evaluate(tmp_path / "run", "--scorer", f"{path}:long").out
    assert results(run) == results(jaxllm.Run(tmp_path / "run"))
    lengths = np.reshape([len(x.output) for x in run.samples()], (2, 6, 3))
    assert (run.metric, run.score) == ("length", pytest.approx(lengths.mean(), abs=1e-6))
    assert run.summary["metrics"]["pass@3"]["mean"] == pytest.approx(
        lengths.max(2).mean(), abs=1e-6
    )

    # The folder never brings its scorer back, even if it is made to name the file.
    (tmp_path / "ran").unlink()
    manifest = tmp_path / "run" / "manifest.json"
    write(manifest, manifest.read_text().replace('"long"', json.dumps(f"{path}:long")))
    assert "grades were not checked" in cli("eval", "replay", tmp_path / "run", "-s", 1).out
    assert "give it again" in cli("eval", "regrade", tmp_path / "run").error
    config = f"scorer = '{path}:long'"
    assert "never runs code" in evaluate(tmp_path / "other", config=config).error
    assert not (tmp_path / "ran").exists()
    assert len(run.replay(llm, seed=1, scorer=lambda text, row: 0)) == 6


@pytest.mark.parametrize(
    ("scorer", "cause"),
    [
        (lambda text, row: row["nope"], "raised KeyError"),
        (lambda text, row: None, "gave None, not a bool"),
        (lambda text, row: float("nan"), "gave nan"),
        (lambda text, row: {text: 1}, "for other samples"),
        (lambda text: 1, "a function of a text and its row"),
    ],
)
def test_a_failed_regrading_changes_nothing(sampled, scorer, cause):
    before = contents(sampled)
    with pytest.raises(InputError, match=cause):
        jaxllm.Run(sampled).regrade(scorer)
    assert contents(sampled) == before


def test_a_failing_or_edited_scorer_costs_no_generation(llm, tmp_path):
    with pytest.raises(InputError, match=r"row .: the scorer <lambda> raised ZeroDivisionError"):
        jaxllm.evaluate(llm, SUMS, scorer=lambda *_: 1 / 0, out=tmp_path, **SETTINGS)
    with mock.patch.object(llm.engine, "run", side_effect=AssertionError):
        for x in np.True_, 0.25:
            run = jaxllm.evaluate(llm, SUMS, scorer=lambda *_, x=x: x, out=tmp_path, **SETTINGS)
            assert run.score == x


def test_the_best_of_k_is_the_mean_over_subsets():
    scores = [0.5, -2, 3, 0.5, 1]
    for k in range(1, 6):
        assert best_of(k, scores) == pytest.approx(
            np.mean([*map(max, itertools.combinations(scores, k))])
        )


def test_after_an_update_nothing_is_stale(load, tmp_path):
    llm, settings = load(), SETTINGS | {"limit": 2, "seeds": 1}
    before, weights = (
        jaxllm.evaluate(llm, SUMS, out=tmp_path, **settings),
        llm.model.params("final_norm.*"),
    )
    llm.update({name: 2 * x for name, x in weights.items()})
    after = jaxllm.evaluate(llm, SUMS, **settings)
    assert after.manifest["fingerprint"] == llm.fingerprint != before.manifest["fingerprint"]
    assert before.compare(after)["explained_by"][0].startswith("model.weights")
    with pytest.raises(InputError, match=r"other settings: model\.weights"):
        jaxllm.evaluate(llm, SUMS, out=tmp_path, **settings)
    llm.update(weights)
    assert results(jaxllm.evaluate(llm, SUMS, **settings)) == results(before)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "task", [SETTINGS, {"prompt": "{question}", "choices": ["a", "b"], "answer": "n"}]
)
def test_adapters_and_steering_are_recorded_and_replayed(load, tiny, tmp_path, task):
    save_adapter(tiny(), tmp_path / "adapter")
    llm, rows = load(lora={"mine": tmp_path / "adapter"}), [SUMS[0] | {"n": 0}]
    steer = {"layers.0.residual": np.linspace(-1, 1, llm.model.config.hidden_size)}
    sweep = {"lora": [None, "mine"], "steer": {"off": None, "on": steer}}
    runs = jaxllm.evaluate(llm, rows, sweep=sweep, out=tmp_path / "runs", **task)
    assert len({*map(results, runs)}) == len({x.manifest["fingerprint"] for x in runs}) == 4
    assert runs[3].varied == {"lora": "mine", "steer": "on"}
    assert "are the same" in cli("eval", "replay", runs[3].path).out


def test_the_answer_is_sought_after_the_thought(load):
    llm = load(chat_template=THINKING)
    settings = {"prompt": "{q}", "answer": "a", "match": "number", "enable_thinking": True}
    with scripted(llm, "<think>\nAnswer: 3\n</think>\n\nSo 4", "<think>\nAnswer: 4"):
        run = jaxllm.evaluate(llm, [{"q": "a", "a": 4}, {"q": "b", "a": 4}], **settings)
    samples = sorted(run.samples(), key=lambda sample: sample.prompt)
    assert [(x.answer, x.score) for x in samples] == [("4", 1), (None, 0)]
    assert samples[0].prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert run.regrade(extract=r"Answer: (\d)").summary["unanswered"] == 2


def test_a_sweep_evaluates_each_prompt_once_and_its_runs_are_ordinary(load):
    llm, outputs = load(), []
    rows = [
        {"question": f"{n:02} and {n} are how many, {n}?", "answer": "#### 1"} for n in range(20)
    ]
    settings, submit = SETTINGS | {"samples": 1, "max_tokens": 2}, llm.engine.submit

    def watched(requests):
        outputs.extend(made := submit(requests))
        return made

    with mock.patch.object(llm.engine, "submit", watched):
        sweep = jaxllm.evaluate(llm, rows, sweep={"temperature": [0.5, 1]}, **settings)
    done = [output.completion() for output in outputs]
    once = sum(map(len, {tuple(x.prompt_ids) for x in done}))
    # Every further request needs only its last token, for the logits.
    assert sum(x.prompt_tokens - x.cached_tokens for x in done) <= once + 3 * 20
    assert len(done) == 4 * 20
    assert [run.varied for run in sweep] == [{"temperature": 0.5}, {"temperature": 1}]
    for run in sweep:
        assert results(run) == results(jaxllm.evaluate(llm, rows, **settings | run.varied))


@pytest.mark.sweep
def test_a_sweep_over_models_is_one_command(evaluate, sampled, tiny, tmp_path):
    models = f"model={tiny()},{tiny(seed=1)}"
    out = evaluate(tmp_path, "--sweep", models, "--sweep", "temperature=0.9,0.5").out
    runs = jaxllm.open_runs([tmp_path])
    names = [f"model={x.name},temperature={t}" for x in (tiny(), tiny(seed=1)) for t in (0.9, 0.5)]
    assert [run.name for run in runs] == names == [x.split()[0] for x in out.splitlines()[1:]]
    assert contents(runs[0].path) == contents(sampled)
    assert len({*map(results, runs)}) == 4
    assert runs.to_pandas().groupby(["model", "temperature"]).size().tolist() == [36] * 4
    assert len(cli("eval", "regrade", tmp_path, "--match", "exact", "--json").out.splitlines()) == 4
    assert "is no evaluation run" in evaluate(tmp_path).error
    assert "is no sweep" in evaluate(sampled, "--sweep", "top_k=1,2").error


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"sweep": {"top_k": 3}}, "takes a list"),
        ({"sweep": {"top_p": [1, 1.0]}}, "different names"),
        ({"sweep": {"top_k": range(999)}}, "512 combinations"),
        ({"sweep": {"top_k": [1, -5]}}, "top_k must be"),
        ({"transform": lambda logits, *_: logits}, "cannot record a transform"),
        ({"seed": 1}, "seed or seeds"),
        ({"rows": []}, "no rows"),
        ({"rows": ["text"]}, "row 0 must be a dict"),
        ({"rows": [*SUMS, {"question": "?"}]}, "row 6: there is no field 'answer'"),
        ({"load": {"context": 32}}, "this one is loaded"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(llm, tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        jaxllm.evaluate(llm, **{"rows": SUMS} | SETTINGS | given, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
