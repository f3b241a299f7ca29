"""The accelerator check keeps to its time, and its report can say no."""

import json

from scripts.checks.accelerator import run
from scripts.checks.accelerator_report import TARGET_SHAPE, TARGET_SIZES, Outcome, report

H100 = "NVIDIA H100 80GB HBM3"
RATES = {"decode_per_second": 160.0, "prefill_per_second": 34e3, "batch_per_second": 6e3}
BF16 = RATES | {"share_of_copy_bandwidth": 0.86, "prefill_tflops": 500.0, "batch_gain": 37.5}


def judged(**figures):
    outcomes = {
        name: Outcome("passed", 1, f"noise\n{json.dumps(x)}") for name, x in figures.items()
    }
    text, all_met = report(H100, TARGET_SHAPE, TARGET_SIZES, outcomes)
    verdicts = {row.split(" | ")[0][2:]: row.split(" | ")[-1][:-2] for row in text.splitlines()}
    return verdicts, all_met


def test_each_figure_is_set_against_its_target():
    bf16 = BF16 | {"device": H100}
    verdicts, all_met = judged(bf16=bf16, q8_0={"decode_per_second": 260.0}, inexact=RATES)
    assert all_met and verdicts["prefill to the rated 989 TFLOP/s"] == "met"
    assert verdicts["decode to transformers"] == "not measured"

    faster = RATES | {"batch_per_second": 7e3}
    verdicts, all_met = judged(bf16=bf16, q8_0={"decode_per_second": 250.0}, inexact=faster)
    missed = [name for name, verdict in verdicts.items() if verdict == "MISSED"]
    assert not all_met and missed == ["Q8_0 decode to bf16", "batch time to --inexact"]


def test_a_part_that_fails_or_hangs_is_reported():
    failed = run(["-c", "print('{\"so_far\": 1}'); raise SystemExit('no device')"], 600)
    assert (failed.state, failed.figures) == ("failed", {"so_far": 1})
    hung = run(["-c", "import time; time.sleep(900)"], 0.1)
    text, all_met = report(H100, TARGET_SHAPE, TARGET_SIZES, {"bf16": failed, "q8_0": hung})
    assert not all_met and "| bf16 | failed |" in text and "| q8_0 | ran out of time |" in text
