"""OpenVINO GenAI and ONNX Runtime GenAI as contestants, each in a worker process.

`ENGINES_PYTHON` is the command of an interpreter that has them, where this one does not.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from scripts.bench.model_files import folder_of, stored

ENGINES = {"OpenVINO": "openvino", "ONNX Runtime": "onnx"}
# The bits of the weights that stand beside each kind of GGUF file.
BITS = {"bf16": 16, "q8_0": 8, "q4_0": 4, "q4_k_m": 4, "iq4_nl": 4, "iq4_xs": 4}
# All three packages report their use over the network unless told not to.
_OFFLINE = ("OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "ORT_DISABLE_TELEMETRY", "HF_HUB_OFFLINE")


def engines_for(weights: str) -> list[str]:
    """ONNX Runtime GenAI does not run 16-bit weights on a CPU."""
    return ["OpenVINO"] if BITS[weights] == 16 else [*ENGINES]


def start(*arguments: Any, **pipes: Any) -> subprocess.Popen:
    python = shlex.split(os.environ.get("ENGINES_PYTHON", "")) or [sys.executable]
    command = [*python, "-m", "scripts.bench.engine_worker", *map(str, arguments)]
    environment = os.environ | dict.fromkeys(_OFFLINE, "1")
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def converted(model: str, form: str, bits: int) -> Path:
    """The folder that the engine's own converter makes."""
    path = stored(model, f"-{form}-{bits}")
    if not path.exists():
        compresses = form == "openvino" and bits < 16
        source = converted(model, form, 16) if compresses else folder_of(model)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, "model")
            if start(f"convert_{form}", source, partial, bits, stdout=2).wait():
                raise click.ClickException(f"{model} could not be converted to {form}")
            partial.rename(path)
    return path


class Engine:
    def __init__(self, name: str, model: str, weights: str, threads: int) -> None:
        form = ENGINES[name]
        self.name, folder = name, converted(model, form, BITS[weights])
        files = [*folder.glob("openvino_model.bin"), *folder.glob("model.onnx.data")]
        self.nbytes = sum(file.stat().st_size for file in files)
        pipe = subprocess.PIPE
        self.process = start("serve", form, folder, threads, stdin=pipe, stdout=pipe)

    def generate(self, prompt: list[int], sequences: int, steps: int) -> tuple[float, float, list]:
        """The seconds to the first token, those of `steps` more, and one sequence's tokens."""
        print(json.dumps([prompt, sequences, steps]), file=self.process.stdin, flush=True)
        if not (reply := self.process.stdout.readline()):
            raise click.ClickException(f"{self.name} stopped")
        first, rest, tokens = json.loads(reply)
        if len(tokens) != steps + 1:
            raise click.ClickException(f"{self.name} made {len(tokens)} tokens, not {steps + 1}")
        return first, rest, tokens

    def close(self) -> None:
        self.process.communicate()
