"""From a model's outputs to their grades, by the task's rule or by the user's function."""

import inspect
import math
import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from jaxllm.errors import InputError, argument
from jaxllm.evaluation import mathematics
from jaxllm.evaluation.answers import after_thought, excerpt, extract_answer
from jaxllm.evaluation.items import Item
from jaxllm.evaluation.rows import Row, plain
from jaxllm.evaluation.statistics import best_of
from jaxllm.evaluation.task import Task

Record = dict[str, Any]
Scorer = Callable[[str, Row], float | Mapping[str, float]]

_GRADES = ("answer", "metrics", "scores")


class Grader:
    def __init__(self, task: Task, scorer: Scorer | None = None) -> None:
        if task.scorer and not scorer:
            raise InputError(
                f"the run's scorer {task.scorer!r:.40} is never loaded from its folder; "
                f"give it again with {argument('scorer')}, or choose {argument('match')}"
            )
        if task.match == "math" and not scorer:
            mathematics.require_library()
        self.task, self.scorer = task, scorer
        self._names: list[str] = []

    def graded(self, item: Item, record: Record) -> Record:
        """The record with new grades, in the place of any that it has."""
        rest = ungraded(record)
        if not item.choices:
            del rest["outputs"][self.task.samples :]  # those of an extension that was given up
            rest["outputs"] = [x | self._grades(item, reply_of(x)) for x in rest["outputs"]]
        head = {"seed": record["seed"], "id": item.id, "answer": item.answer}
        return head | {"metrics": metrics(self.task, head | rest)} | rest

    def _grades(self, item: Item, reply: str) -> Record:
        task, answer = self.task, extract_answer(self.task, reply)
        if self.scorer:
            text = reply if task.extract is None else excerpt(reply, task.extract)
            return {"answer": answer, "scores": self._scored(self.scorer, item, text)}
        # A reply may also be the very list that the answer's cell holds.
        right = answer in (*item.expected, item.fields[task.answer or ""])
        if answer and not right and task.match == "math":
            right = any(mathematics.equivalent(each, answer) for each in item.expected)
        return {"answer": answer, "scores": {"accuracy": float(right)}}

    def _scored(self, scorer: Scorer, item: Item, text: str) -> dict[str, float]:
        where = f"{item.where}: the scorer {self.task.scorer}"
        try:
            given = scorer(text, Row(plain(item.row)))  # a copy, which it may change
        except Exception as error:
            raise InputError(f"{where} raised {error!r:.200} on {text!r:.60}") from error
        scores = plain(given if isinstance(given, Mapping) else {"score": given})
        values = scores.values()
        if not (values and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values)):
            raise InputError(f"{where} gave {given!r:.60}, not a bool, a number or a dict of them")
        self._names = self._names or list(scores)
        if scores.keys() != {*self._names}:
            raise InputError(f"{where} gave {list(scores)}, after {self._names} for other samples")
        return {name: float(scores[name]) for name in self._names}


def scorer_name(scorer: Scorer) -> str:
    """Checks now what can be checked, since a scorer is first called after all generation."""
    try:
        inspect.signature(scorer).bind("text", {})
    except TypeError as error:
        raise InputError(f"a scorer is a function of a text and its row: {error}") from None
    except ValueError:  # A function written in C may not tell its signature.
        pass
    return getattr(getattr(scorer, "func", scorer), "__name__", type(scorer).__name__)


def ungraded(record: Record) -> Record:
    outputs = [{k: x for k, x in each.items() if k not in _GRADES} for each in record["outputs"]]
    return {name: x for name, x in record.items() if name not in _GRADES} | {"outputs": outputs}


def reply_of(output: Record) -> str:
    """What follows the thought, with any tool calls as the model wrote them."""
    split = "content" in output and "tool_calls" not in output
    return output["content"] if split else after_thought(output["text"])


def scores_of(record: Record, output: Record) -> dict[str, float]:
    """A sample's scores. Version 1 stored none, and compared answers with ==."""
    return output.get("scores") or {"accuracy": float(output["answer"] == record["answer"])}


def likeliest(outputs: list[Record], per_character: bool = False) -> int:
    sums = [math.fsum(x["logprobs"]) / (len(x["text"]) if per_character else 1) for x in outputs]
    return sums.index(max(sums))


def metrics(task: Task, record: Record) -> dict[str, float]:
    """One item's scores under one seed. The first is the main one."""
    outputs = record["outputs"]
    if task.choices is not None:
        return {
            "accuracy": float(likeliest(outputs) == record["answer"]),
            "accuracy_norm": float(likeliest(outputs, per_character=True) == record["answer"]),
        }
    samples = [scores_of(record, output) for output in outputs]
    found = {name: math.fsum(x[name] for x in samples) / len(samples) for name in samples[0]}
    main = [next(iter(scores.values())) for scores in samples]
    found |= {f"pass@{k}": best_of(k, main) for k in task.pass_at}
    if len(outputs) > 1 and not task.scorer:
        # Samples without an answer do not vote, and a tie goes to the earliest.
        answers = [output["answer"] for output in outputs]
        winner = Counter(filter(None, answers)).most_common(1)
        found["majority"] = main[answers.index(winner[0][0])] if winner else 0.0
    return found
