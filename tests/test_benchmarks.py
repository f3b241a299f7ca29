"""The benchmarks count the right peers, and still run. No test here looks at a time."""

import importlib.util
import json
import os

import pytest
from click.testing import CliRunner

from scripts.bench import command, compare, model_files, plot, served

TINY = ["-m", "configs/models/tiny.json", "-w", "q4_0", "-r", "1", "-t", "1"]
OURS = "jaxllm, portable"


def test_a_ratio_is_to_the_fastest_of_a_team_whose_slow_members_retire():
    speeds = {
        OURS: [10, 40, 30],
        "llama.cpp": [8, 16, 99],
        "llama.cpp, flash": [10, 20, 10],
        "OpenVINO": [2, 99, 99],
        "ONNX Runtime": [5, 5, 5],
    }
    rates = compare.in_turns({who: iter(x).__next__ for who, x in speeds.items()}, rounds=3)
    assert [len(results) for results in rates.values()] == [3, 2, 3, 1, 3]
    found = compare.figures(rates, OURS)
    assert (found["ratio"], found["peer"]) == (2, "llama.cpp, flash")
    assert (found["other ratio"], found["other peer"]) == (6, "ONNX Runtime")


@pytest.fixture
def run(tmp_path_factory, monkeypatch, request):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr(model_files, "cache_folder", tmp_path_factory.getbasetemp)
    monkeypatch.chdir(request.config.rootpath)

    def run(script, *arguments):
        result = CliRunner().invoke(script.main, [*TINY, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.mark.sweep
@pytest.mark.parametrize("others", [[], ["--others"]])
def test_every_work_is_compared_and_drawn(run, tmp_path, monkeypatch, others):
    if others and not (os.getenv("ENGINES_PYTHON") or importlib.util.find_spec("openvino_genai")):
        pytest.skip("OpenVINO GenAI and ONNX Runtime GenAI are not installed")
    monkeypatch.setitem(compare.WORKS, "decode at 4096", compare.Work(64, 8))
    works = ["decode", "prefill 512", "16 sequences", "decode at 4096"]
    text = run(compare, *others, *(f"--work={work}" for work in works))
    lines = [json.loads(line) for line in text.splitlines()]
    assert [line["work"] for line in lines] == works
    assert all("ratio" in x and ("other ratio" in x) == bool(others) for x in lines)
    (tmp_path / "figures").write_text(text)
    plot.main(tmp_path / "figures", tmp_path / "plot.svg")
    assert "16 sequences, Q4_0" in (tmp_path / "plot.svg").read_text()


@pytest.mark.sweep
def test_served_clients_share_their_prefix(run):
    peer = [f"--llama-server={path}"] if (path := os.getenv("LLAMA_SERVER")) else []
    line = json.loads(run(served, "--clients=2", "--requests=1", "--prefix=32", *peer))
    assert line["first token"][OURS]["cached tokens"] == 32
    assert ("ratio" in line) == bool(peer)


@pytest.mark.sweep
def test_whole_commands_are_compared(run):
    names = [line.partition(":")[0] for line in run(command, "-n8", "--short=8").splitlines()]
    assert names[1:] == ["jaxllm generate", "jaxllm bench", "generate -n 8"]
