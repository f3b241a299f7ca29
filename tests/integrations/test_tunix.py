"""The rollout engine with the real tunix, which has an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PYTHON = Path(os.environ.get("TUNIX_PYTHON") or Path(sys.prefix, "tunix/bin/python"))


@pytest.mark.sweep
@pytest.mark.skipif(not PYTHON.exists(), reason="`scripts/test --all` installs tunix")
def test_tunix_trains_with_the_rollout_engine(tiny):
    # tunix's Llama has one base for rope, whatever its config says, and its Gemma one epsilon.
    # Its Gemma 2 counts left padding as part of the window, so the window holds a whole row.
    base, gemma = {"rope_theta": 1e6}, {"rms_norm_eps": 1e-6, "sliding_window": 64}
    models = {"llama": base, "qwen2": base, "qwen3-moe": base | {"norm_topk_prob": True}}
    models |= {"gemma2": gemma, "gemma3": gemma}
    folders = [tiny(name, layers=1, **settings) for name, settings in models.items()]
    command = [PYTHON, "-m", "tests.integrations.with_tunix", *folders]
    offline = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | offline, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
