import io
import json
from typing import NamedTuple

import pytest

import jaxllm.cli

# The library's shapes in the other tests, so that little is compiled twice.
SHAPE = ("-c", 64, "-np", 8)
PROMPT = "Once upon a time"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def record(self):
        [record] = self.records
        return record

    @property
    def error(self):
        """The one line of a clean failure."""
        *notices, last = self.err.splitlines()
        assert self.status in (1, 2)
        assert last.startswith("jaxllm: error: ")
        assert all(line.startswith("jaxllm: ") and "error" not in line for line in notices if line)
        return last


def exact(record):
    """All of a --json line that the exactness contract covers."""
    return [record[name] for name in ("tokens", "logprobs", "text", "finish_reason")]


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        return Result(jaxllm.cli.run(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def generate(cli, tiny):
    """Eight tokens under seed 7, unless later flags say otherwise."""
    usual = ("-m", tiny(), *SHAPE, "-n", 8, "-s", 7, "--ignore-eos")
    return lambda *arguments: cli("generate", *usual, *arguments)


@pytest.fixture
def lines(tmp_path):
    """Writes a prompts file. Text goes in as it is, and anything else as JSON."""

    def write(*records):
        path = tmp_path / "prompts.jsonl"
        path.write_text(
            "".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in records)
        )
        return path

    return write
