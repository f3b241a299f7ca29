"""Sets what check_accelerator measured against the targets for an H100."""

import json
import math
import operator
import re
from typing import Any, NamedTuple

TARGET_SHAPE = "llama-3.1-8b"
TARGET_SIZES = {"prompt": 2048, "batch": 64, "depth": 512}
RATED_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}  # dense bf16, by the data sheets
RATES = {
    "decode": "decode_per_second",
    "prefill": "prefill_per_second",
    "batch": "batch_per_second",
}
BENCHMARKS = ("bf16", "portable", "q8_0", "q4_k_m", "transformers", "inexact")
_FELL_BACK = re.compile("using xla for it|using the slower xla|the host will run loops")
_RELATIONS = {"at least": operator.ge, "over": operator.gt, "under": operator.lt}


class Outcome(NamedTuple):
    state: str
    seconds: float
    printed: str

    @property
    def figures(self) -> dict[str, Any]:
        """The last line of JSON that it printed."""
        lines = [x for x in self.printed.splitlines() if x.startswith('{"') and x.endswith("}")]
        return json.loads(lines[-1]) if lines else {}


def report(
    machine: str, shape: str, sizes: dict[str, int], outcomes: dict[str, Outcome]
) -> tuple[str, bool]:
    """The text, and whether every part passed and no target that applies was missed."""
    figures = {name: outcomes[name].figures if name in outcomes else {} for name in BENCHMARKS}
    applies = "H100" in machine and shape == TARGET_SHAPE and TARGET_SIZES.items() <= sizes.items()
    targets = [
        (name, value, f"{relation} {goal}", _verdict(value, relation, goal))
        for name, value, relation, goal in _targets(figures)
    ]
    parts = [(name, x.state, round(x.seconds), _gist(x)) for name, x in outcomes.items()]
    keys = dict.fromkeys(key for each in figures.values() for key in each)
    rows = [(key, *(each.get(key, "") for each in figures.values())) for key in keys]
    lines = {line for x in outcomes.values() for line in x.printed.splitlines()}
    fallbacks = sorted(x for x in lines if x.startswith("jaxllm: ") and _FELL_BACK.search(x))
    sections = [
        f"# {shape} on {machine}",
        "Random weights; a prompt of {prompt}; a batch of {batch} at a depth of {depth}.".format(
            **sizes
        ),
        _table(("Part", "Result", "Seconds", "Last words"), parts),
        *fallbacks,
        "## Targets",
        *[f"They are for {TARGET_SHAPE} on an H100 at the default sizes, which this run is not."]
        * (not applies),
        _table(("Ratio", "Measured", "Target", "Verdict"), targets),
        "## Figures",
        _table(("", *BENCHMARKS), rows),
    ]
    passed = all(x.state == "passed" for x in outcomes.values()) and not fallbacks
    missed = applies and any(verdict == "MISSED" for *_, verdict in targets)
    return "\n\n".join(sections) + "\n", passed and not missed


def _targets(figures: dict[str, dict[str, Any]]) -> list[tuple[str, float, str, float]]:
    def of(part: str, key: str) -> float:
        return figures[part].get(key, math.nan)

    rated = RATED_TFLOPS.get(figures["bf16"].get("device", ""))
    peak = f"the rated {rated} TFLOP/s" if rated else "the measured matrix product"
    arithmetic = of("bf16", "prefill_tflops") / (rated or of("bf16", "matmul_tflops"))
    q8, q4 = (
        of(part, RATES["decode"]) / of("bf16", RATES["decode"]) for part in ("q8_0", "q4_k_m")
    )
    share = "share_of_copy_bandwidth"
    return [
        ("bf16 decode to copy bandwidth", of("bf16", share), "at least", 0.85),
        ("portable decode to copy bandwidth", of("portable", share), "at least", 0.7),
        ("Q8_0 decode to bf16", q8, "at least", 1.6),
        ("Q4_K_M decode to bf16", q4, "at least", 2.3),
        (f"prefill to {peak}", arithmetic, "at least", 0.5),
        ("batch to one sequence", of("bf16", "batch_gain"), "at least", 35),
        *(
            (f"{name} to transformers", of("bf16", key) / of("transformers", key), "over", 1)
            for name, key in RATES.items()
        ),
        *(
            (f"{name} time to --inexact", of("inexact", key) / of("bf16", key), "under", 1.1)
            for name, key in RATES.items()
        ),
    ]


def _verdict(value: float, relation: str, goal: float) -> str:
    if math.isnan(value):
        return "not measured"
    return "met" if _RELATIONS[relation](value, goal) else "MISSED"


def _gist(outcome: Outcome) -> str:
    if outcome.state == "passed" and outcome.figures:
        return ""
    return outcome.printed.strip().rpartition("\n")[2][:120].replace("|", "/")


def _table(head: tuple, rows: list) -> str:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return "" if math.isnan(value) else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"

    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)
