"""Training, against PEFT's losses and gradients, and across interruptions."""

import contextlib
import dataclasses
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints import open_checkpoint, peft
from jaxllm.checkpoints.reading import read_json
from jaxllm.errors import InputError
from jaxllm.finetune.examples import Example, pack
from jaxllm.finetune.training import Learner, Recipe, train
from tests.adapters.conftest import reference_model
from tests.checkpoints.helpers import edit_json, refused
from tests.support import random_tokens
from tests.tiers import tiered

DATA = Path(__file__).with_name("data")
BASE = DATA.parents[1] / "checkpoints" / "data" / "orbax-v1"  # one quantized layer
EXAMPLES = DATA / "examples.jsonl"
RECIPE = Recipe(steps=6, batch_size=3, learning_rate=0.02, rank=1, attention_only=True, context=64)
FLAGS = ("--steps", 6, "-b", 3, "-lr", 0.02, "--rank", 1, "--attention-only", "-c", 64)


OLDER = ["gemma2", "gpt2", "mixtral"]
NEWER = ["gemma4", "gemma4-moe", "gpt-neox", "olmo3", "ministral3", "gpt-oss", "deepseek-v3"]
NEWER += ["qwen3-next", "nemotron-h", "lfm2"]


@pytest.mark.parametrize("name", tiered(OLDER + NEWER, ["gemma2"]))
def test_peft_loads_what_is_written_and_has_the_same_loss_and_gradients(tiny, tmp_path, name):
    import torch
    from peft import PeftModel

    base = open_checkpoint(folder := tiny(name, layers=1) if name in OLDER else tiny(name))
    model = jaxllm.load(base, context=64, cache_type="f32").model
    modules = peft.list_modules(base, mlp=True)
    learner = Learner(model, modules, Recipe(rank=2, alpha=3.0), 64)
    vector = np.float32(np.random.default_rng(0).normal(0, 0.1, learner.start["factors"].shape))
    examples = [Example(random_tokens(n, n), [i > 4 for i in range(n)]) for n in (9, 30)]
    [run] = pack(examples, 64)
    loss, gradient = jax.device_get(learner._gradient(vector, learner._model, run))

    peft.write_adapter(tmp_path, learner.factors({"factors": vector}), 3.0, "")
    with warnings.catch_warnings(action="error", category=UserWarning):
        reference = PeftModel.from_pretrained(reference_model(folder), tmp_path, is_trainable=True)
    expected = 0
    for tokens, _ in examples:
        logits = reference.eval()(torch.tensor([tokens])).logits[0]
        expected -= logits.log_softmax(1)[range(4, len(tokens) - 1), tokens[5:]].sum()
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-3)
    gradients = {name: x.grad for name, x in reference.named_parameters() if x.requires_grad}
    assert len(gradients) == 2 * len(modules)
    for module, pair in learner.factors({"factors": gradient}).items():
        for letter, actual in zip("AB", pair, strict=True):
            module = module.replace("backbone.", "model.")  # as transformers renames it
            theirs = gradients[f"base_model.model.{module}.lora_{letter}.default.weight"]
            np.testing.assert_allclose(actual, theirs, rtol=0, atol=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["granite4", "nemotron-h", "lfm2"])
def test_attention_only_leaves_the_mlps_of_a_hybrid_alone(tiny, name):
    modules = peft.list_modules(open_checkpoint(tiny(name)), mlp=False)
    roles = {role.removeprefix("shared_") for module in modules for role in module.outputs}
    assert {"query", "input"} <= roles and not roles & {"gate", "up", "down"}


def start(folder, recipe=RECIPE, data=EXAMPLES, base=BASE):
    return contextlib.closing(train(open_checkpoint(base), data, folder, recipe, save_every=2))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with start(folder := tmp_path_factory.mktemp("unbroken")) as training:
        return folder, list(training)


@pytest.fixture
def stored(tmp_path, request):
    """This recipe's training, stopped after two steps, by default in the format's first version."""
    version = getattr(request, "param", 1)
    return shutil.copytree(DATA / f"training-v{version}", tmp_path / "training")


def test_training_lowers_the_held_out_loss(unbroken):
    reports = unbroken[1]
    assert [report.step for report in reports] == [0, 2, 4, 6]
    assert reports[-1].held_out_loss < reports[0].held_out_loss - 0.1


def test_the_command_resumes_to_the_same_adapter(unbroken, cli, tmp_path):
    folder, reports = unbroken
    with start(tmp_path) as training:
        assert [next(training), next(training)] == reports[:2]
        with refused("another process is writing", InputError), start(tmp_path) as second:
            next(second)
    assert not (tmp_path / peft.WEIGHTS).exists()
    records = cli("finetune", "-m", BASE, "-f", EXAMPLES, "-o", tmp_path, *FLAGS, "--json").records
    assert [(each["step"], each["held_out_loss"]) for each in records] == [
        (report.step, report.held_out_loss) for report in reports[1::2]
    ]
    assert (tmp_path / peft.WEIGHTS).read_bytes() == (folder / peft.WEIGHTS).read_bytes()
    assert jaxllm.load(BASE, lora=tmp_path).fingerprint != jaxllm.load(BASE).fingerprint


@pytest.mark.parametrize("stored", tiered([1, 2], [1]), indirect=True)
def test_a_stored_training_resumes(unbroken, stored, caplog):
    version = read_json(stored / "training.json")["version"]
    with start(stored) as training:
        reports = list(training)
    assert ("the arithmetic has changed" in caplog.text) == (version == 1)
    assert read_json(stored / "training.json") == read_json(unbroken[0] / "training.json")
    assert [report.step for report in reports] == [2, 4, 6]
    if version == 1:  # as release 0.1.0 went on, which did not round the activations to 8 bits
        losses = [report.held_out_loss for report in reports]
        assert losses == pytest.approx([6.1096, 5.4079, 5.0865], abs=1e-2)
    else:  # it came from another machine
        assert [*reports[-1]] == pytest.approx([*unbroken[1][-1]], abs=1e-3)


def test_changes_are_refused_and_nothing_is_overwritten(stored, tiny, lines):
    before = contents(stored)
    for cause, change in {
        "steps was 6 and is now 7": {"recipe": dataclasses.replace(RECIPE, steps=7)},
        "data was": {"data": lines({"text": "a"}, {"text": "b"})},
        "model was": {"base": tiny()},
    }.items():
        with refused(cause, InputError), start(stored, **change) as training:
            next(training)
    with refused("holds other files", InputError), start(stored.parent) as training:
        next(training)
    assert contents(stored) == before
    edit_json(stored / "training.json", version=3)
    with refused("format version 3", InputError), start(stored) as training:
        next(training)


def test_a_damaged_checkpoint_is_refused(stored):
    edit_json(stored / "checkpoints/2/digest/metadata", factors="0")
    with refused("damaged"), start(stored) as training:
        next(training)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--rank", 0), "rank must be"),
        (("-lr", "nan"), "learning_rate must be"),
        (("--held-out", "absent.jsonl"), "cannot read absent.jsonl"),
        (("-c", 2), "no answer within the context"),
    ],
)
def test_bad_arguments_leave_no_folder(cli, lines, tmp_path, flags, cause):
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    data, folder = lines({"messages": turns}), tmp_path / "new"
    assert cause in cli("finetune", "-m", BASE, "-f", data, "-o", folder, *flags).error
    assert not folder.exists()
