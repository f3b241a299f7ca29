"""From a CSV file to a paper's figures: two models, two temperatures, three seeds, one scorer.

    python examples/compare_models.py

It writes the runs to runs/quiz, and their report to runs/quiz/report.html. A second call finds
the runs finished, and only writes the report.
"""

import re
from pathlib import Path

import jaxllm

DATA = Path(__file__).with_name("quiz.csv")
MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def grade(reply, row):
    """A reply is correct if its first sentence names an answer. A cell lists them as `8|eight`."""
    sentence = re.split(r"(?<=[.!?])\s", reply.strip())[0]
    answers = "|".join(map(re.escape, row["answer"].split("|")))
    return {
        "correct": re.search(rf"\b({answers})\b", sentence, re.IGNORECASE) is not None,
        "words": len(reply.split()),
    }


def main(models=MODELS, out="runs/quiz", max_tokens=24, limit=None):
    runs = jaxllm.evaluate(
        models,
        DATA,
        prompt="{question} Answer briefly.",
        chat=True,
        scorer=grade,
        sweep={"temperature": [0.3, 1.0]},
        seeds=[1, 2, 3],
        max_tokens=max_tokens,
        limit=limit,
        out=out,
    )
    for run in runs:
        print(f"{run.name}: {run.score:.1%} correct")
    page = jaxllm.report(runs, out, title="Two sizes of SmolLM2 on a short quiz", by="topic")
    print(f"Open {page}")
    return runs


if __name__ == "__main__":
    main()
