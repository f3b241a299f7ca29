"""The one table of options, and all that follows from it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxllm import InputError
from jaxllm.options import OPTIONS, Options
from jaxllm.server.fields import Fields
from jaxllm.server.options import blaming_option, given_options
from jaxllm.server.refusal import Refusal

ROOT = Path(__file__).parents[1]

RELEASED = (
    '{"seed": 7, "sample": 0, "stop": ["x"], "special": false, "top_logprobs": 0, "samplers": '
    '["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]'
    ', "logit_bias": [[5, false]], "ignore_eos": false, "dry_sequence_breakers": '
    r'["\n", ":", "\"", "*"], "context_shift": false, "keep": 2, "discard": 0.5, '
    '"group_factor": 1, "group_width": 512, "regex": "a+", "temperature": 1.0, "top_k": 3, '
    '"top_p": 1.0, "min_p": 0.0, "typical_p": 1.0, "top_n_sigma": -1.0, "min_keep": 0, '
    '"repeat_last_n": 64, "repeat_penalty": 1.0, "frequency_penalty": 0.0, '
    '"presence_penalty": 0.0, "dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, '
    '"dry_penalty_last_n": -1, "xtc_probability": 0.0, "xtc_threshold": 0.1, '
    '"dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "mirostat": 0, "mirostat_tau": 5.0, '
    '"mirostat_eta": 0.1}'
)


def test_stored_settings_keep_their_released_bytes():
    given = {
        "seed": 7,
        "regex": "a+",
        "stop": "x",
        "top_k": 3,
        "logit_bias": {5: False},
        "n_keep": 2,
    }
    assert json.dumps(Options.parse(given).stored_settings()) == RELEASED
    assert Options.parse(json.loads(RELEASED)) == Options.parse(given)


@pytest.mark.parametrize("name", [*OPTIONS, "top_kay"])
def test_an_error_carries_the_options_name(name):
    with pytest.raises(InputError, match=name) as caught:
        Options.parse({"seed": 0} | {name: object()})
    assert caught.value.field == name


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"max_tokens": 3, "n_predict": 1.5}, "n_predict"),
        ({"logit_bias": [[-1, 0]], "top_k": 3}, "logit_bias"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "regex"),
    ],
)
def test_the_server_blames_the_field_that_set_the_option(body, field):
    given = given_options(Fields(body))
    with pytest.raises(Refusal) as caught, blaming_option(given):
        Options.parse({x.option: x.value for x in given})
    assert caught.value.field == field


def test_the_server_blames_a_grammar_that_the_model_could_never_finish(load, monkeypatch):
    inputs, given = load().engine.inputs, given_options(Fields({"regex": "a"}))
    monkeypatch.setattr(inputs.tokenizer, "end_tokens", frozenset())
    with pytest.raises(Refusal, match="no end token") as caught, blaming_option(given):
        inputs.request([5], Options.parse({"regex": "a"}))
    assert (caught.value.status, caught.value.field) == (400, "regex")


def python(code, folder=ROOT):
    return subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)


def test_the_list_of_commands_does_not_wait_for_jax():
    code = "import sys, jaxllm.cli; jaxllm.cli.run(['--help']); print('jax' in sys.modules)"
    assert re.search(r"generate +\w.*False\n$", python(code), re.DOTALL)


USE_ADDITIONS = """
import numpy as np
from jaxllm import sampling
from jaxllm.cli import generate, request_flags
from jaxllm.options import Options
from jaxllm.server.fields import Fields
from jaxllm.server.options import given_options

typed = generate.command.make_context("generate", ["--top-a", "0.5", "--patience", "3"]).params
sent = given_options(Fields({"top_a": 0.5, "patience": 3}))
assert request_flags.request_options(typed) == {x.option: x.value for x in sent}
options = Options.parse({x.option: x.value for x in sent})
params = sampling.SamplerParams(**options.numbers, order=sampling.order("at"))
logits = sampling.process(params, sampling.init(params, 0), np.log([0.6, 0.25, 0.15]))
print(options.patience, np.isfinite(logits).tolist())
"""


@pytest.mark.sweep
def test_a_new_stage_takes_one_file_and_one_line_and_a_new_option_one_line(tmp_path):
    package = shutil.copytree(ROOT / "jaxllm", tmp_path / "jaxllm")

    def add_line(path, before, line):
        (package / path).write_text((package / path).read_text().replace(before, line + before, 1))

    [stage] = re.findall(r'```python\n(""".*?)```', (ROOT / "docs/sampling.md").read_text(), re.S)
    (package / "sampling/stages/top_a.py").write_text(stage)
    add_line("sampling/stages/__init__.py", '    "temperature",\n', '    "top_a",\n')
    option = '    patience: int = _option(0, between(0, 9), "How long to wait.")\n'
    add_line("options/__init__.py", "    discard: ", option)
    assert python(USE_ADDITIONS, tmp_path) == "3 [True, True, False]\n"
