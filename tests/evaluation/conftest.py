import contextlib
import io
import json

import pytest

import jaxllm.cli
from jaxllm.evaluation.items import items_of, read_data
from tests.cli.conftest import SHAPE, Result

# A tiny model's context holds about 60 characters.
SUMS = [{"question": f"{a}+{a + 3}?", "answer": f"So\n#### {2 * a + 3}"} for a in range(6)]
WORDS = [
    {"id": 10, "context": "Once upon a", "endings": ["time", "hour", "the weather"], "label": 0},
    {"id": 9, "context": "It is what", "endings": ["they, or", "it is"], "label": 1},
    {"id": 11, "context": 'The "user"', "endings": ["and;\nthe", "é", "more"], "label": 2},
    {"id": 2, "context": "a small", "endings": ["model", "friends"], "label": 0},
]
CHOOSING = 'id = "id"\nprompt = "{context}"\nchoices = "endings"\nanswer = "label"\n'
SAMPLING = """
prompt = "Q: {question}\\nA:"
answer = "answer"
answer_extract = '####(.*)'
match = "number"
seeds = [1, 2]
samples = 3

[sampling]
temperature = 0.9
max_tokens = 10
regex = '[0-9 a-e]*'
"""
SETTINGS = {  # the same task, as `jaxllm.evaluate` takes it
    "prompt": "Q: {question}\nA:",
    "answer": "answer",
    "answer_extract": "####(.*)",
    "match": "number",
    "seeds": [1, 2],
    "samples": 3,
    "temperature": 0.9,
    "max_tokens": 10,
    "regex": "[0-9 a-e]*",
}


def cli(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = jaxllm.cli.run(list(map(str, arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def write(path, content):
    """Text goes in as it is, and a list as JSON Lines."""
    text = content if isinstance(content, str) else "".join(json.dumps(x) + "\n" for x in content)
    path.write_bytes(text.encode())
    return path


def read_items(data, task, limit=None):
    return items_of(task, read_data(data, [task], limit))


def records(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="session")
def evaluate(tiny, tmp_path_factory):
    """evaluate(out, *flags) runs the sampled task, or another `config` on other `rows`."""

    def run(out, *flags, config=SAMPLING, rows=SUMS):
        folder = tmp_path_factory.mktemp("task")
        files = write(folder / "task.toml", config), "--data", write(folder / "data.jsonl", rows)
        return cli("eval", *files, "-m", tiny(), *SHAPE, "-o", out, *flags)

    return run


@pytest.fixture(scope="session")
def sampled(evaluate, tmp_path_factory):
    """The folder of one unbroken run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("sampled")
    result = evaluate(folder)
    assert result.status == 0, result.err
    return folder


@pytest.fixture(scope="session")
def llm(load):
    return load()


@pytest.fixture(scope="session")
def reference_logprobs(tiny):
    """By transformers: the log-probabilities of every token, after each of the given ones."""
    import torch
    import transformers

    def compute(tokens, **settings):
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny(**settings))
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()

    return compute
