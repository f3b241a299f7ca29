"""The provider for Inspect AI, with the real package, which is slow to import."""

import asyncio
import importlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jaxllm import InputError
from tests.scripted import THINKING, scripted
from tests.support import set_burst

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[2]
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
QUESTIONS = [f"Q{number}" for number in range(4)]


@pytest.fixture
def ai(tmp_path, monkeypatch):
    for folder in "XDG_DATA_HOME", "XDG_CACHE_HOME", "INSPECT_LOG_DIR":
        monkeypatch.setenv(folder, str(tmp_path))
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    for name in "dataset", "model", "solver", "tool", "util":
        importlib.import_module(f"inspect_ai.{name}")
    importlib.import_module("jaxllm.integrations.inspect_ai")
    return sys.modules["inspect_ai"]


@pytest.fixture(scope="module")
def llm(load):
    llm = load(chat_template=TEMPLATE)
    set_burst(llm.engine, 0)
    return llm


def evaluate(ai, llm, questions, solver=None, **settings):
    samples = [ai.dataset.Sample(x, id=x) for x in questions]
    task = ai.Task(samples, solver=solver or ai.solver.generate())
    [log] = ai.eval(task, ai.model.get_model("jaxllm/mine", llm=llm, memoize=False), **settings)
    assert log.status == "success", log.error
    return log.samples


def generate(ai, llm, prompt="Hi", **settings):
    model = ai.model.get_model("jaxllm/mine", llm=llm, memoize=False)
    return asyncio.run(model.generate(prompt, config=ai.model.GenerateConfig(**settings)))


def test_epochs_differ_and_repeat_and_share_steps(ai, llm, monkeypatch):
    step, sizes = llm.engine.step, []
    monkeypatch.setattr(
        llm.engine, "step", lambda: (step(), sizes.append(llm.engine.stats().running))
    )
    settings = {"epochs": 3, "max_tokens": 40, "extra_body": {"ignore_eos": True}}
    first, second = (
        {(x.id, x.epoch): x.output.completion for x in evaluate(ai, llm, QUESTIONS, **own)}
        for own in (settings, settings | {"max_connections": 1})
    )
    assert first == second and len(set(first.values())) == 12 and max(sizes) > 1
    options = llm.recommended | {"max_tokens": 40, "ignore_eos": True, "chat": True}
    assert first["Q1", 3] == llm.generate("Q1", seed=0, sample=2, **options)[0].text


def test_asking_again_within_a_sample_draws_again(ai, llm):
    @ai.solver.solver
    def twice():
        async def solve(state, generate):
            outputs = [await ai.model.get_model().generate(state.messages) for _ in range(2)]
            state.metadata["texts"] = [x.completion for x in outputs]
            return state

        return solve

    samples = evaluate(ai, llm, ["Q"], twice(), epochs=2, max_tokens=8)
    assert len({text for x in samples for text in x.metadata["texts"]}) == 4


def test_settings_and_logprobs_are_the_librarys(ai, llm):
    same = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "seed": 5, "max_tokens": 6}
    same |= {"logit_bias": {7: 2.0}, "frequency_penalty": 1.0, "top_logprobs": 2}
    steered = {"steer": {"layers.0.residual": [0.1] * 64}}
    more = {"num_choices": 2, "logprobs": True, "prompt_logprobs": 1, "extra_body": steered}
    output = generate(ai, llm, **same, **more)
    options = llm.recommended | same | {"penalize_generated_only": True, "repeat_last_n": -1}
    expected = llm.generate("Hi", chat=True, n=2, **options, **steered)
    for choice, out in zip(output.choices, expected, strict=True):
        assert (choice.message.text, choice.stop_reason) == (out.text, "max_tokens")
        assert [x.logprob for x in choice.logprobs.content] == out.logprobs
        tops = [[top.logprob for top in x.top_logprobs] for x in choice.logprobs.content]
        assert tops == [[logprob for _, logprob in top] for top in out.top_logprobs]
    [score] = llm.score([(out.prompt_ids[:1], out.prompt_ids[1:])], **steered)
    assert [x.logprob for x in choice.prompt_logprobs.content] == score.logprobs
    assert (output.usage.input_tokens, output.usage.output_tokens) == (out.prompt_tokens, 12)


def test_a_schema_and_a_full_context(ai, llm):
    schema = ai.model.ResponseSchema(name="x", json_schema=ai.util.JSONSchema(type="boolean"))
    assert json.loads(generate(ai, llm, response_schema=schema).completion) in (True, False)
    for length in 60, 70:
        output = generate(ai, llm, "~" * length, max_tokens=9, extra_body={"ignore_eos": True})
        assert output.stop_reason == "model_length"


def test_what_is_not_supported_is_refused_by_name(ai, llm):
    for name, value in {"best_of": 2, "verbosity": "low", "extra_body": {"top_kay": 1}}.items():
        with pytest.raises((InputError, RuntimeError), match=f"{name}|top_kay"):
            generate(ai, llm, **{name: value})
    image = ai.model.ContentImage(image="data:image/png;base64,AAAA")
    with pytest.raises((InputError, RuntimeError), match="image content"):
        generate(ai, llm, [ai.model.ChatMessageUser(content=[image])])
    with pytest.raises(InputError, match="'device'"):
        ai.model.get_model("jaxllm/absent", device="cuda")


def test_a_thought_and_a_tool_call_go_out_and_come_back(ai, load, monkeypatch):
    llm, sent = load(context=1024, chat_template=THINKING), []
    submit = llm.engine.submit
    monkeypatch.setattr(llm.engine, "submit", lambda x: sent.extend(x) or submit(x))

    @ai.tool.tool
    def add():
        async def execute(x: int, y: int):
            """Adds.

            Args:
                x: One.
                y: Another.
            """
            return x + y

        return execute

    call = '<tool_call>\n{"name": "add", "arguments": {"x": 20, "y": 22}}\n</tool_call>'
    solver = [ai.solver.use_tools(add()), ai.solver.generate()]
    with scripted(llm, f"<think>\nHm.\n</think>\n\n{call}", "It is 42."):
        [sample] = evaluate(ai, llm, ["Sum?"], solver, reasoning_tokens=50)
    _, asking, result, answer = sample.messages
    assert asking.content[0].reasoning == "Hm." and not asking.text
    assert [(x.function, x.arguments) for x in asking.tool_calls] == [("add", {"x": 20, "y": 22})]
    assert (result.text, answer.text) == ("42", "It is 42.")
    second = llm.tokenizer.decode(sent[1].tokens, special=True)
    assert f"<think>\nHm.\n</think>\n\n{call}<|im_end|>\n<|im_start|>tool\n42" in second
    assert sent[1].options.reasoning_budget == 50


def test_the_entry_point_serves_the_command_line(ai, tiny, tmp_path):
    """The project's own metadata is put in reach, as installing it would do."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (installed := tmp_path / "jaxllm-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: jaxllm\nVersion: 0\n")
    [(name, module)] = points["inspect_ai"].items()
    (installed / "entry_points.txt").write_text(f"[inspect_ai]\n{name} = {module}\n")
    (tmp_path / "task.py").write_text(
        "from inspect_ai import Task, task\nfrom inspect_ai.dataset import Sample\n"
        "@task\ndef one():\n    return Task([Sample('Hi')])\n"
    )
    (tmp_path / "model.json").write_text(json.dumps({"context": 64, "chat_template": TEMPLATE}))
    command = "eval task.py --model-config model.json --max-tokens 3 --log-format json"
    subprocess.run(
        [sys.executable, "-m", "inspect_ai", *command.split(), "--model", f"jaxllm/{tiny()}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        check=True,
    )
    [log] = tmp_path.glob("*_one_*.json")
    assert json.loads(log.read_text())["samples"][0]["output"]["usage"]["output_tokens"] == 3
