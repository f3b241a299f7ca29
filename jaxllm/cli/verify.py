"""jaxllm verify"""

import json
import logging
import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, output
from jaxllm.errors import JaxllmError

if TYPE_CHECKING:
    from jaxllm.diagnostics.verify_probe import Probe, Token

log = logging.getLogger("jaxllm")

_COUNT = click.IntRange(min=8)


@click.command()
@flags.source_flags
@click.option("-p", "--n-prompt", "prompt", type=_COUNT, default=300, help="Prompt tokens.  [300]")
@click.option("-n", "--n-gen", "new", type=_COUNT, default=24, help="Tokens to generate.  [24]")
@click.option("-s", "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="[0]")
@flags.json_flag
@flags.engine_flags
@click.option("--as-new-process", "given", hidden=True)
def command(as_json: bool, given: str | None, **values: Any) -> None:
    """Check each line of the exactness contract on this device, with these flags."""
    from jaxllm.diagnostics.verify import verify
    from jaxllm.diagnostics.verify_probe import trace

    if given:
        output.write_json(trace(_load(json.loads(given)).run()))
        return
    elsewhere = _in_new_process(values)
    probe = _load(dict(values))
    log.info(f"comparing {probe.new} sampled tokens after a prompt of {len(probe.prompt)}")
    log.info("the checks compile many programs, so a first run takes minutes")
    log.setLevel(logging.WARNING)  # or notices would break up the table
    failures = []
    for verdict in verify(probe, threads=values["threads"], elsewhere=elsewhere):
        if as_json:
            output.write_json(verdict._asdict())
        else:
            output.write("{:24}{:9}{}\n".format(*verdict))
        failures += [verdict.check] * (verdict.result == "differs")
    if failures:
        raise JaxllmError(f"results are not exact here; they differ in: {'; '.join(failures)}")


def _load(values: flags.Values) -> "Probe":
    from jaxllm.diagnostics.verify_probe import SLOTS, Probe

    llm = flags.load(values, slots=SLOTS)
    return Probe.fitting(llm, values["prompt"], values["new"], values["seed"])


def _in_new_process(values: flags.Values) -> list["Token"]:
    """It runs before this process takes the device, which two often cannot share."""
    from jaxllm.checkpoints import open_checkpoint
    from jaxllm.diagnostics.verify_probe import Token

    model, source = flags.take_source(dict(values))
    open_checkpoint(model, **source)  # so that a download shows its progress
    log.info("running a new process first")
    child = subprocess.run(
        [sys.executable, "-P", "-m", "jaxllm", "verify", "--as-new-process", json.dumps(values)],
        # A compiler may tune itself differently each time, which its cache would hide.
        env=os.environ
        | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        _, reported, cause = child.stderr.rpartition("jaxllm: error: ")
        last = "".join(cause.strip().splitlines()[-1:])
        raise JaxllmError(
            last if reported else f"a new process ended with {child.returncode}: {last}"
        )
    return [Token(*pair) for pair in json.loads(child.stdout.splitlines()[-1])]
