"""A run repeats to the bit, however it is made."""

import json
import random
import shutil
from pathlib import Path

import pytest

from jaxllm.evaluation import feeding, runner
from jaxllm.files.locks import lock
from tests.evaluation.conftest import SAMPLING, SUMS, cli, contents, records, write

OLD = Path(__file__).parent / "data" / "run-v1"


def same_results(first, second):
    names = "results.jsonl", "summary.json", "items.jsonl"
    return all((first / name).read_bytes() == (second / name).read_bytes() for name in names)


def unfinished(run, folder, tail=b"", lines=5):
    """As a kill leaves it."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("results*", "summary*"))
    kept = (run / "results.jsonl").read_bytes().splitlines(keepends=True)[:lines]
    (folder / "results.partial.jsonl").write_bytes(b"".join(kept) + tail)
    return folder


def test_every_sample_is_its_own_and_is_what_generate_gives(sampled, llm):
    all_records = records(sampled)
    assert len({tuple(x["tokens"]) for r in all_records for x in r["outputs"]}) == 6 * 2 * 3
    record = next(r for r in all_records if (r["answer"], r["seed"]) == ("7", 2))
    options = {"temperature": 0.9, "max_tokens": 10, "regex": "[0-9 a-e]*"}
    outs = llm.generate("Q: 2+5?\nA:", seed=record["sampler_seed"], n=3, **options)
    assert [(x["tokens"], x["logprobs"]) for x in record["outputs"]] == [
        (out.tokens, out.logprobs) for out in outs
    ]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(("-np", 1), marks=pytest.mark.sweep),
        pytest.param(("-np", 16), marks=pytest.mark.sweep),
        ("-md", "DRAFT", "--draft-min", 2),
    ],
    ids=str,
)
def test_the_engine_s_shape_changes_no_byte(evaluate, sampled, tmp_path, tiny, flags):
    assert evaluate(tmp_path, *(tiny() if x == "DRAFT" else x for x in flags)).status == 0
    assert same_results(tmp_path, sampled)


def test_small_blocks_change_no_byte(evaluate, sampled, tmp_path, monkeypatch):
    monkeypatch.setattr(feeding, "MAX_REQUESTS", 2)
    assert evaluate(tmp_path).status == 0
    assert same_results(tmp_path, sampled)


def test_order_and_subset_do_not_matter(evaluate, sampled, tmp_path):
    shuffled = random.Random(0).sample(SUMS, len(SUMS))
    evaluate(tmp_path / "all", rows=shuffled)
    assert same_results(tmp_path / "all", sampled)
    evaluate(tmp_path / "some", "--limit", 2, "-s", 2, rows=shuffled)
    some = records(tmp_path / "some")
    assert len(some) == 2
    assert all(record in records(sampled) for record in some)


@pytest.mark.parametrize(
    ("lines", "tail"), [(0, b""), (5, b'{"seed": 1, "id'), (7, b"\0" * 99), (12, b"")]
)
def test_a_killed_run_resumes(evaluate, sampled, tmp_path, lines, tail):
    folder = unfinished(sampled, tmp_path / "run", tail, lines)
    result = evaluate(folder)
    assert (f"has {lines} of 12" if lines else "writing") in result.err
    assert contents(folder) == contents(sampled)


def test_an_interrupted_run_keeps_its_records_and_does_only_the_rest(
    evaluate, sampled, tmp_path, monkeypatch
):
    asked, real = [], runner.records

    def four_records(engine, work):
        asked.append(len(work))
        for count, record in enumerate(real(engine, work)):
            if count == 4:
                raise KeyboardInterrupt
            yield record

    monkeypatch.setattr(runner, "records", four_records)
    assert [evaluate(tmp_path).status for _ in range(4)] == [130, 130, 0, 0]
    assert asked == [12, 8, 4, 0]
    assert same_results(tmp_path, sampled)


def test_a_damaged_record_is_named_and_kept(evaluate, sampled, tmp_path):
    folder = unfinished(sampled, tmp_path / "run", b'{"seed": 1}\n')
    before = contents(folder)
    assert "results.partial.jsonl, line 6: damaged" in evaluate(folder).error
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "rows", "field"),
    [
        (("--temp", 0.8), SUMS, "task.sampling.temperature (0.9 against 0.8)"),
        (("--seeds", "1,3"), SUMS, "task.seeds"),
        (("--split", "1/2"), SUMS, "split"),
        ((), SUMS[1:], "data.items"),
        (("--cache-type", "bf16"), SUMS, "model.cache_type"),
        (("--quantize", "q8_0"), SUMS, "model.weights"),
    ],
)
def test_other_settings_are_refused(evaluate, sampled, tmp_path, flags, rows, field):
    folder = unfinished(sampled, tmp_path / "run", b"{")
    before = contents(folder)
    assert field in evaluate(folder, *flags, rows=rows).error
    assert contents(folder) == before


def test_a_default_spelled_out_is_the_same_setting(evaluate, sampled):
    assert "has 12 of 12" in evaluate(sampled, "--top-p", 1, "--seeds", "2,1").err


def test_a_folder_in_other_use_is_left_alone(evaluate, tmp_path):
    notes = write(tmp_path / "results.jsonl", "mine")
    for out in tmp_path, notes:
        assert "is no evaluation run" in evaluate(out).error
    assert contents(tmp_path) == {"results.jsonl": b"mine"}
    with lock(tmp_path / "busy"):
        assert "another process" in evaluate(tmp_path / "busy").error


@pytest.mark.parametrize("count", [2, 5])
def test_parts_merge_into_the_whole(evaluate, sampled, tmp_path, count):
    parts, whole = [tmp_path / str(index) for index in range(count, 0, -1)], tmp_path / "whole"
    for part in parts:
        assert f"part {part.name} of" in evaluate(part, "--split", f"{part.name}/{count}").out
    for wrong in parts[1:], [*parts, parts[0]], [sampled, *parts[1:]]:
        assert "parts once" in cli("eval", "merge", *wrong, "-o", whole).error
    assert "other settings" in cli("eval", "merge", *parts, "-o", parts[0]).error
    assert cli("eval", "merge", *parts, "-o", whole).status == 0
    assert contents(whole) == contents(sampled)


def test_only_finished_parts_of_one_run_merge(evaluate, tmp_path):
    evaluate(tmp_path / "1", "--split", "1/2")
    evaluate(tmp_path / "2", "--split", "2/2", "-n", 2)
    unfinished(tmp_path / "1", tmp_path / "begun")
    for name, cause in ("2", "task.sampling.max_tokens"), ("begun", "is not finished"):
        result = cli("eval", "merge", tmp_path / "1", tmp_path / name, "-o", tmp_path / "whole")
        assert cause in result.error
    assert not (tmp_path / "whole").exists()


def test_replay_checks_every_bit(sampled, tmp_path):
    assert "12 of 12 records are the same" in cli("eval", "replay", sampled).out
    edited, lines = shutil.copytree(sampled, tmp_path / "run"), records(sampled)
    lines[3]["outputs"][1]["logprobs"][0] += 1e-7
    write(edited / "results.jsonl", lines)
    result = cli("eval", "replay", edited, "--item", lines[3]["id"])
    assert "1 of 2 records differ" in result.error
    assert "seed 1, sample 1: the log-probability of token 0" in result.out
    assert "no field of the manifest" in result.out
    assert cli("eval", "replay", edited, "--item", lines[3]["id"], "-s", 2).status == 0
    assert "no record of item 'x'" in cli("eval", "replay", edited, "--item", "x").error


def test_a_run_from_a_gpu_with_the_cpu_s_bits_resumes_and_replays_here(evaluate, sampled, tmp_path):
    run = unfinished(sampled, tmp_path / "run")
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["load"] |= {"backend": "gpu", "arithmetic": "portable"}
    manifest["machine"]["device"] = "NVIDIA H100"
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert evaluate(run).status == 0 and same_results(run, sampled)
    assert "12 of 12 records are the same" in cli("eval", "replay", run).out


def test_compare_quotes_the_texts_where_they_part(sampled, tmp_path):
    lines = records(sampled)
    output = lines[0]["outputs"][0]
    for ending in "left", "right":
        output["text"] = "x" * 30 + "abcdefghijklmnopqrst" + ending
        output["tokens"][-1] += 1
        write(shutil.copytree(sampled, tmp_path / ending) / "results.jsonl", lines)
    out = cli("eval", "compare", tmp_path / "left", tmp_path / "right").out
    assert "in 'abcdefghijklmnopqrstleft' against 'abcdefghijklmnopqrstright'" in out


def test_replay_names_what_changed(sampled, tiny):
    result = cli("eval", "replay", sampled, "-s", 1, "-m", tiny(seed=1))
    assert "6 of 6 records differ" in result.error
    assert "explained by: model.weights" in result.out


def test_compare_finds_the_first_token_and_its_cause(evaluate, sampled, tmp_path):
    same = cli("eval", "compare", sampled, sampled, "--json").record
    assert (same["records"], same["differing_records"], same["first_difference"]) == (12, 0, None)

    evaluate(tmp_path, "--temp", 0.5, "--pass-at", 2, "-b", 16)
    a, b = records(sampled), records(tmp_path)
    item, sample, token = next(
        (x["id"], sample, token)
        for x, y in zip(a, b, strict=True)
        for sample in range(3)
        for token, both in enumerate(
            zip(*(r["outputs"][sample]["tokens"] for r in (x, y)), strict=False)
        )
        if both[0] != both[1]
    )
    out = cli("eval", "compare", sampled, tmp_path).out
    assert f"first difference: item {item}, seed 1, sample {sample}: token {token} is" in out
    assert "explained by: task.sampling.temperature (0.9 against 0.5)\n" in out
    assert "also changed: load.batch_size" in out


@pytest.mark.parametrize(
    ("flags", "found", "cause"),
    [
        (("-p", "{question}"), "prompts' tokens differ", "task.prompt"),
        (("--seeds", 7), "token", "task.seeds"),
        (("--samples", 4), "numbers of samples", "task.samples"),
        (("--extract", "a"), "graded otherwise", "task.extract"),
    ],
)
def test_compare_blames_the_right_field(evaluate, sampled, tmp_path, flags, found, cause):
    evaluate(tmp_path, *flags)
    comparison = cli("eval", "compare", sampled, tmp_path, "--json").record
    assert found in comparison["first_difference"]
    assert [text.split()[0] for text in comparison["explained_by"]] == [cause]


def test_runs_of_other_items_do_not_compare(evaluate, sampled, tmp_path):
    evaluate(tmp_path, config=SAMPLING, rows=[{"question": "1+1?", "answer": "#### 2"}])
    assert "no item in common" in cli("eval", "compare", sampled, tmp_path).error


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("manifest.json", '"version": 1', '"version": 3', "version 3, and this release reads 1"),
        ("manifest.json", '"split"', '"splat"', "it has no 'split'"),
        ("manifest.json", '"data": {', '"data": [], "x": {', "data is no object"),
        ("manifest.json", "{", "[", "cannot read"),
        ("items.jsonl", "?", "!", "has changed"),
        ("results.jsonl", '"accuracy": ', '"accuracy": 1', "line 1: damaged"),
        ("results.jsonl", '"tokens": [', '"tokens": [1, ', "line 1: damaged"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, name, old, new, cause):
    folder = shutil.copytree(OLD, tmp_path / "run")
    write(folder / name, (OLD / name).read_text().replace(old, new, 1))
    assert cause in cli("eval", "compare", OLD, folder).error


def test_the_manifest_says_what_made_the_run(sampled, llm):
    manifest = json.loads((sampled / "manifest.json").read_text())
    assert manifest["fingerprint"] == llm.fingerprint
    assert manifest["model"]["tokenizer"] == llm.tokenizer.identity
    assert manifest["task"]["sampling"]["top_k"] == 0
    assert manifest["data"]["count"] == 6
