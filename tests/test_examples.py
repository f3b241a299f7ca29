"""Runs every script in examples/, and every example in a docstring."""

import doctest
import functools
import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from tests.server.conftest import BATCH, CELLS, CONTEXT, SLOTS
from tests.tiers import tiered

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = sorted(path.stem for path in ROOT.glob("examples/*.py"))


def beam_search(example, tiny, tmp_path):
    """Equals transformers' beams, and a plain search in which beams end."""
    import torch
    import transformers

    llm, search = jaxllm.load(tiny(), context=64, cache_type="f32"), example["beam_search"]
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    prompt = llm.tokenizer.encode("Once upon a time")
    settings = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 6}
    theirs = reference.generate(torch.tensor([prompt]), eos_token_id=None, **settings)
    ours = search(llm.model, np.int32(prompt), np.int32([-2]), 4, 6)
    assert ours.tokens.tolist() == theirs[:, len(prompt) :].tolist()

    stop, beams = int(ours.tokens[0, 2]), [(0.0, [])]
    for _ in range(6):
        found = [beam for beam in beams if stop in beam[1]]
        for score, tokens in (beam for beam in beams if stop not in beam[1]):
            logprobs = reference(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(0)
            found += [(score + x, [*tokens, token]) for token, x in enumerate(logprobs.tolist())]
        beams = sorted(found, reverse=True)[:4]
    ours = search(llm.model, np.int32(prompt), np.int32([stop]), 4, 6)
    assert [row[row >= 0].tolist() for row in np.array(ours.tokens)] == [x for _, x in beams]
    np.testing.assert_allclose(ours.scores, [score for score, _ in beams], atol=1e-3)
    assert ours.ended.any() and np.isfinite(example["main"](tiny(), max_tokens=6).scores).all()


def own_model(example, tiny, tmp_path):
    """It recites, through the cache, what it learned without one."""
    assert example["main"]() == [example["TEXT"][:27], example["TEXT"][:39]]


def compare_models(example, tiny, tmp_path):
    """Its report has the scores that its scorer gives to the stored replies."""
    grade, row = example["grade"], {"answer": "8|eight"}
    verdicts = [grade(x, row)["correct"] for x in ("It has Eight.", "18", "Six. Or 8.", "8")]
    assert verdicts == [True, False, False, True]
    shape = {"context": CONTEXT, "slots": SLOTS, "batch_size": BATCH, "cells": CELLS}
    models = {"a": jaxllm.load(tiny(), **shape), "b": jaxllm.load(tiny(seed=1), **shape)}
    runs = example["main"](models, max_tokens=6, limit=14)
    table = Path("runs/quiz/report_files/scores.md").read_text().splitlines()[2:]
    labels = [f"{model}, temperature {value}" for model in "ab" for value in (0.3, 1.0)]
    for label, run, line in zip(labels, runs, table, strict=True):
        words = [len(sample.output.split()) for sample in run.samples()]
        assert len(words) == 14 * 3 and line.startswith(f"| {label} | 14 |")
        assert float(line.split("|")[4].split()[0]) == pytest.approx(np.mean(words), rel=0.01)
    assert "By topic" in Path("runs/quiz/report.html").read_text()


def logit_lens(example, tiny, tmp_path):
    """Each layer's guess is what transformers' norm and head make of that layer's output."""
    import torch
    import transformers

    text, reference = "Once upon a time", transformers.AutoModelForCausalLM.from_pretrained(tiny())
    tokens = torch.tensor([jaxllm.load(tiny(), context=64).tokenizer.encode(text)])
    out = reference(tokens, output_hidden_states=True)
    logits = torch.cat([reference.lm_head(reference.model.norm(out.hidden_states[1])), out.logits])
    assert example["main"](tiny(), text).tolist() == logits.argmax(2).tolist()
    assert (tmp_path / "logit_lens.png").read_bytes().startswith(b"\x89PNG")


def steering(example, tiny, tmp_path):
    """A strength of zero changes no bit, and another does."""
    zero, steered = example["main"](tiny(), strengths=(0, 2), max_tokens=1)
    llm = jaxllm.load(tiny(), context=64)
    [plain] = llm.generate(example["PROMPT"], max_tokens=1, temperature=0.5, seed=1)
    assert plain.logprobs == zero.logprobs != steered.logprobs


def grpo(example, tiny, tmp_path):
    """It learns, a control does not, and a run that is killed resumes to the same bytes."""
    settings = {"name": str(tiny(layers=1)), "steps": 12, "max_tokens": 4}
    run = functools.partial(example["main"], learning_rate=0.05, **settings)
    (trained, state), (control, _) = run("whole"), run("control", learning_rate=0)
    assert trained > 1.5 * control

    script = str(ROOT / "examples/grpo.py")
    code = f"import runpy; runpy.run_path({script!r})['main']('cut', 0.05, **{settings})"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        next(line for line in child.stdout if line.startswith("step 4:"))
        child.kill()
    assert Path("cut/3").exists() and not Path("cut/12").exists()
    resumed = jax.tree.leaves(run("cut")[1])
    assert [x.tobytes() for x in resumed] == [x.tobytes() for x in jax.tree.leaves(state)]


# Each example needs a check here. It gets the script's names, and runs its `main` at a tiny size.
CHECKS = {
    check.__name__: check
    for check in [beam_search, grpo, compare_models, logit_lens, own_model, steering]
}
ALWAYS = ["compare_models"]  # the others are sweeps


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_has_a_check(name):
    assert name in CHECKS
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 100


@pytest.mark.parametrize("name", tiered(EXAMPLES, ALWAYS))
def test_an_example_runs(name, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CHECKS[name](runpy.run_path(ROOT / f"examples/{name}.py"), tiny, tmp_path)


def modules_with_examples():
    for path in sorted(ROOT.glob("jaxllm/**/*.py")):
        if ">>> " in path.read_text():
            parts = path.relative_to(ROOT).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


@pytest.mark.sweep
@pytest.mark.parametrize("module", list(modules_with_examples()))
def test_a_docstrings_examples_run(module, load):
    llm = load()
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxllm": jaxllm, "llm": llm, "model": llm.model}
    names |= {"kv": jaxllm.kv, "sampling": jaxllm.sampling}
    failed, tried = doctest.testmod(importlib.import_module(module), globs=names)
    assert tried and not failed
