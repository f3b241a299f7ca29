"""From a completion to its answer, and from a record to its scores."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from jaxllm.errors import InputError
from jaxllm.evaluation.statistics import pass_at
from jaxllm.evaluation.task import Task

_NUMBER = re.compile(
    r"""(?<![0-9])([-\u2212]?)\$?  # the dash of 16-3 is no sign
    ([0-9]+(?:,[0-9]{3}(?![0-9]))* | (?<![\w.])(?=\.[0-9]))  # 1,234, or the nothing before .5
    (?:\.([0-9]+))?""",
    re.VERBOSE,
)


def extract_answer(task: Task, completion: str) -> str | None:
    """A completion's answer, in a form that compares by ==."""
    text = _excerpt(completion, task.extract)
    if task.match == "exact":
        return text or None
    numbers = _NUMBER.findall(text)
    return _plain_number(*numbers[-1]) if numbers else None


def right_answer(task: Task, solution: str) -> str:
    """In the same form. A number must stand alone, so that (3) or 1,5 is never misread."""
    text = _excerpt(solution, task.answer_extract)
    if not text:
        raise InputError(f"answer_extract finds nothing in the text that ends {solution[-40:]!r}")
    if task.match == "exact":
        return text
    if not (number := _NUMBER.fullmatch(text.removesuffix("."))):
        raise InputError(
            f"the answer {text!r:.40} is no plain number; write it as -1234.5, "
            "or pick it out with answer_extract"
        )
    return _plain_number(*number.groups(""))


def metrics(task: Task, record: Mapping[str, Any]) -> dict[str, float]:
    """One item's scores under one seed, each from 0 to 1."""
    outputs, answer = record["outputs"], record["answer"]
    if task.choices is not None:
        sums = [math.fsum(output["logprobs"]) for output in outputs]
        per_character = [x / len(output["text"]) for x, output in zip(sums, outputs, strict=True)]
        return {
            "accuracy": float(sums.index(max(sums)) == answer),
            "accuracy_norm": float(per_character.index(max(per_character)) == answer),
        }
    answers = [output["answer"] for output in outputs]
    correct = answers.count(answer)
    scores = {"accuracy": correct / len(answers)}
    scores |= {f"pass@{k}": pass_at(k, correct, len(answers)) for k in task.pass_at}
    if len(answers) > 1:
        # Samples without an answer do not vote, and a tie goes to the earliest.
        winner = Counter(filter(None, answers)).most_common(1)
        scores["majority"] = float(bool(winner) and winner[0][0] == answer)
    return scores


def _excerpt(text: str, pattern: str | None) -> str:
    """The last match's first group that took part, or else that whole match."""
    if pattern is not None:
        if not (matches := list(re.finditer(pattern, text))):
            return ""
        text = next((group for group in matches[-1].groups() if group is not None), matches[-1][0])
    return text.strip()


def _plain_number(sign: str, whole: str, fraction: str) -> str:
    digits = f"{whole.replace(',', '').lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")
    return digits if digits == "0" or not sign else f"-{digits}"
