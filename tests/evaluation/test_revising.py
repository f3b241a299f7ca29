"""Extending and regrading give the run that one go would have made, and old folders still work."""

import itertools
import shutil
from pathlib import Path
from unittest import mock

import pytest

import jaxllm
from jaxllm import InputError
from jaxllm.evaluation import jobs
from jaxllm.evaluation.journal import Journal
from jaxllm.evaluation.report.results import Results
from jaxllm.evaluation.task import Task
from tests.evaluation.conftest import SETTINGS, SUMS, cli, contents, read_items, records

DATA = Path(__file__).parent / "data"
FEWER = {"seeds": 2, "samples": 2, "limit": 4}


def in_one_go(llm, folder, **settings):
    return jaxllm.evaluate(llm, SUMS, out=folder, **SETTINGS | settings)


@pytest.fixture(scope="module")
def whole(llm, tmp_path_factory):
    return contents(in_one_go(llm, tmp_path_factory.mktemp("whole")).path)


@pytest.fixture(scope="module")
def small(llm, tmp_path_factory):
    return in_one_go(llm, tmp_path_factory.mktemp("small"), **FEWER).path


def test_a_stored_run_is_read_once_unless_it_changes_while_the_model_loads(llm, small, tmp_path):
    folder = shutil.copytree(small, tmp_path / "run")
    with mock.patch.object(jobs, "Folder", wraps=jobs.Folder) as opened:
        in_one_go(llm, folder, **FEWER)
    assert opened.call_count == 1

    def loader(name):
        jaxllm.Run(folder).regrade(match="exact")
        return llm

    with pytest.raises(InputError, match=r"other settings: task\.match"):
        in_one_go("a name", folder, loader=loader, **FEWER)


def test_an_extended_run_is_the_run_made_in_one_go(llm, small, whole, tmp_path):
    stale = jaxllm.Run(folder := shutil.copytree(small, tmp_path / "run"))
    with mock.patch.object(llm.engine, "run", wraps=llm.engine.run) as run:
        assert contents(in_one_go(llm, folder).path) == whole
    assert len(run.call_args.args[0]) == 2 * 3 * 6 - 2 * 4
    with pytest.raises(InputError, match="has changed since it was opened"):
        list(stale.samples())
    assert "has changed since it was opened" in repr(stale)
    for name, value in FEWER.items():
        with pytest.raises(InputError, match="only add seeds, samples or items"):
            in_one_go(llm, folder, **{name: value})


def test_a_stopped_extension_keeps_the_old_run_and_its_own_work(llm, small, whole, tmp_path):
    folder, add, calls = shutil.copytree(small, tmp_path / "run"), Journal.add, itertools.count()

    def five_records(journal, record):
        if next(calls) == 5:
            raise KeyboardInterrupt
        add(journal, record)

    with mock.patch.object(Journal, "add", five_records), pytest.raises(KeyboardInterrupt):
        in_one_go(llm, folder)
    in_one_go(llm, folder, **FEWER).regrade()
    assert contents(small).items() < contents(folder).items()
    with mock.patch.object(Journal, "add", autospec=True, side_effect=add) as added:
        assert contents(in_one_go(llm, folder).path) == whole
    assert added.call_count == 12 - 5


@pytest.mark.parametrize("moves", range(8))
def test_a_kill_while_files_are_replaced_leaves_a_whole_run(small, tmp_path, moves):
    """The folder is copied as it is before each rename, which is what a kill would leave."""
    folder, calls = shutil.copytree(small, tmp_path / "run"), itertools.count()

    def spy(move):
        def copy_first(path, target):
            if next(calls) == moves:
                shutil.copytree(folder, tmp_path / "killed")
            return move(path, target)

        return mock.patch.object(Path, move.__name__, copy_first)

    with spy(Path.replace), spy(Path.rename):
        jaxllm.Run(folder).regrade(extract="([0-9])")
    left = jaxllm.Run(tmp_path / "killed")
    assert list(left.records()) == records(folder if left.task.extract else small)
    assert contents(left.regrade(extract="([0-9])").path) == contents(folder)
    assert records(folder) != records(small)


def test_regrading_needs_no_model_and_gives_the_run_made_in_one_go(evaluate, sampled, tmp_path):
    flags = "--extract", "([0-9])", "--match", "exact", "--pass-at", "1,2"
    evaluate(tmp_path / "fresh", *flags)
    assert "regrade it" in evaluate(sampled, *flags).error
    with mock.patch("jaxllm.loading.load", side_effect=AssertionError):
        assert cli("eval", "regrade", sampled, "-o", tmp_path / "run", *flags).status == 0
        assert contents(tmp_path / "run") == contents(tmp_path / "fresh")
        assert "another run" in cli("eval", "regrade", sampled, "-o", tmp_path / "run").error
        cli(
            "eval",
            "regrade",
            tmp_path / "run",
            "--extract",
            "",
            "--match",
            "number",
            "--pass-at",
            3,
        )
    assert contents(tmp_path / "run") == contents(sampled)
    with pytest.raises(InputError, match="and not prompt"):
        jaxllm.Run(sampled).regrade(prompt="{question}")


def test_a_regraded_run_keeps_its_ids_when_it_grows(llm, tmp_path):
    rows = [{"q": "a", "a": "1,000", "other": 7}, {"q": "b", "a": "2.50", "other": 8}]
    settings = {"prompt": "{q}", "answer": "a", "regex": "1e3", "out": tmp_path}
    first = jaxllm.evaluate(llm, rows, limit=1, **settings)
    [kept] = first.items
    assert (first.score, first.regrade(match="number").score) == (0, 1)
    grown = jaxllm.evaluate(llm, rows, match="number", **settings)
    assert grown.score == 0.5 and kept.id in [item.id for item in grown.items]
    assert sorted(x.expected for x in grown.regrade(answer="other").samples()) == [["7"], ["8"]]


def test_runs_pair_their_items_however_their_ids_came_about(llm, tmp_path):
    rows, settings = [{"q": "a", "a": "1,000"}], {"prompt": "{q}", "answer": "a", "regex": "1e3"}
    regraded = jaxllm.evaluate(llm, rows, **settings).regrade(match="number")
    fresh = jaxllm.evaluate(llm, rows, match="number", **settings)
    assert regraded.items[0].id != fresh.items[0].id
    assert regraded.compare(fresh)["items"] == fresh.compare(regraded)["items"] == 1
    assert Results([fresh, regraded], (), None).ids == [fresh.items[0].id]


def test_a_pattern_may_still_pick_the_answer_out_of_a_list_s_text():
    task = Task.parse({"prompt": "{q}", "answer": "a", "answer_extract": r'^\["(.*?)"'})
    assert read_items([{"q": "?", "a": ["x", "y"]}], task)[0].expected == ["x"]


@pytest.mark.parametrize("name", ["run-v1", "run-v1-misgraded", "sweep-v1/top_k=5"])
def test_a_stored_folder_opens_whole_and_replays(tiny, tmp_path, name):
    assert cli("eval", "merge", DATA / name, "-o", tmp_path).status == 0
    assert contents(tmp_path) == contents(DATA / name)
    assert all("?" in sample.prompt for sample in jaxllm.Run(DATA / name).samples())
    result = cli("eval", "replay", DATA / name, "-m", tiny())
    assert result.status == 0, result.out
    assert ("corrected grade" in result.out) == ("misgraded" in name)


def test_a_stored_sweep_opens():
    [run] = jaxllm.open_runs([DATA / "sweep-v1"])
    assert (run.varied, run.manifest["version"], run.columns[-1]) == ({"top_k": 5}, 2, "meta.topic")


def test_a_run_of_version_1_is_corrected_only_when_asked(llm, tiny, tmp_path):
    old = jaxllm.Run(folder := shutil.copytree(DATA / "run-v1-misgraded", tmp_path / "run"))
    listed = cli("eval", "replay", folder, "-m", tiny()).out
    assert "'1000' is now graded right" in listed and "'1000' is now graded wrong" in listed
    rows = [{"q": "a?", "a": 1000}, {"q": "b?", "a": 3}]
    settings = {"prompt": "{q}", "answer": "a", "match": "number", "regex": "1e3"}
    jaxllm.evaluate(llm, rows, out=folder, **settings)
    assert contents(folder) == contents(DATA / "run-v1-misgraded")

    def right(run):
        return [sample.expected for sample in run.samples() if sample.score]

    regraded = old.regrade(out=tmp_path / "new")
    assert (right(old), right(regraded), regraded.replay(llm)) == ([["3"]], [["1000"]], [])
    for out in folder, tmp_path / "fresh":
        jaxllm.evaluate(llm, rows, out=out, seeds=[0, 1], **settings)
    assert contents(folder) == contents(tmp_path / "fresh")
