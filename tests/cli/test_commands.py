"""tokenize, convert, bench and the command line as a whole."""

import pytest

import jaxllm
from jaxllm.cli import COMMANDS
from tests.cli.conftest import PROMPT, SHAPE, exact
from tests.tiny_models import BOS, IM_END


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(cli, name):
    status, out, _ = cli(name, "-h")
    assert (status, out.split()[:3]) == (0, ["Usage:", "jaxllm", name])


def test_the_version_is_the_package_s(cli):
    assert cli("--version").out.split()[-1] == jaxllm.__version__


def test_tokenize_shows_ids_and_pieces(cli, tiny):
    def tokenize(*flags):
        return cli("tokenize", "-m", tiny(), "-p", r"the é\n<|im_end|>", *flags)

    ids, record = tokenize("--ids").record, tokenize("--json").record
    assert (ids[0], ids[-1], record["tokens"]) == (BOS, IM_END, ids)
    assert "".join(record["pieces"]) == "<s>the \\xc3\\xa9\n<|im_end|>"
    assert [int(line.split()[0]) for line in tokenize().out.splitlines()] == ids
    assert tokenize("--ids", "--no-bos").record == ids[1:]
    assert IM_END not in tokenize("--ids", "--no-parse-special").record


def test_a_converted_model_gives_the_same_bits_and_is_never_overwritten(
    cli, generate, tiny, tmp_path
):
    convert = ("convert", "-m", tiny(), "-o", tmp_path / "new")
    assert cli(*convert).status == 0
    assert str(tmp_path / "new") in cli(*convert).error
    converted = generate("-p", PROMPT, "--json", "-m", tmp_path / "new").record
    original = generate("-p", PROMPT, "--json").record
    assert exact(converted) == exact(original)
    assert converted["fingerprint"] == original["fingerprint"]


def test_bench_reports_its_figures(cli, tiny, monkeypatch):
    monkeypatch.setattr("jaxllm.diagnostics.benchmark.read_bandwidth", lambda threads: 1e10)
    monkeypatch.setattr("jaxllm.diagnostics.benchmark.copy_bandwidth", lambda threads: 1e10)
    monkeypatch.setattr("jaxllm.diagnostics.benchmark.matmul_rate", lambda: 1e11)
    bench = ("bench", "-m", tiny(), *SHAPE, "--cells", 512, "-p", 8, "-n", 4, "-r", 1)
    assert set(cli(*bench, "--json").record) == {
        *("prefill_per_second", "decode_per_second", "decode_gb_per_second", "read_gb_per_second"),
        *("share_of_bandwidth", "overhead_share", "peak_memory_mb", "weights_mb", "cache_mb"),
        *("prefill_tflops", "matmul_tflops", "share_of_matmul"),
        *("copy_gb_per_second", "share_of_copy_bandwidth", "fingerprint", "device"),
    }
    labels = [line.split()[0] for line in cli(*bench).out.splitlines()]
    assert labels == ["prefill", "arithmetic", "decode", "bandwidth", "overhead", "peak"]
    assert "-c" in cli(*bench, "-d", 64).error
