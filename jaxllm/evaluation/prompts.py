"""What an item is asked, with its examples. It takes no model to say."""

import itertools
from collections.abc import Sequence

from jaxllm.errors import InputError
from jaxllm.evaluation.items import Example, Unit, digest
from jaxllm.evaluation.task import Task


class Prompts:
    def __init__(self, task: Task, examples: Sequence[Example] = ()) -> None:
        self.task = task
        self._ranked = {
            seed: sorted(examples, key=lambda shot: digest("shot", seed, shot.id))
            for seed in task.seeds
        }

    def messages(self, unit: Unit) -> list[dict[str, str]]:
        system_prompt = self.task.system_prompt
        turns = [("system", system_prompt)] if system_prompt is not None else []
        preamble = self.task.preamble
        for shot in self.shots(unit):
            turns += [("user", preamble + shot.prompt), ("assistant", shot.solution)]
            preamble = ""
        turns.append(("user", preamble + unit.item.prompt))
        return [{"role": role, "content": text} for role, text in turns]

    def raw(self, unit: Unit) -> tuple[str, str]:
        """The text, and what joins a choice to it. A space belongs to the word that follows."""
        task = self.task
        shown = [shot.prompt + task.delimiter + shot.solution for shot in self.shots(unit)]
        text = task.preamble + task.separator.join([*shown, unit.item.prompt])
        head = text if task.choices is None else text.rstrip(" ")
        return head, text[len(head) :] + task.delimiter

    def shown(self, unit: Unit) -> str:
        """For a record that does not hold its prompt. The model's chat template is left out."""
        if not self.task.chat:
            return self.raw(unit)[0]
        return "\n\n".join(f"{x['role']}: {x['content']}" for x in self.messages(unit))

    def order(self, unit: Unit) -> tuple[str, ...]:
        """A key that sorts prompts with a common start next to each other."""
        shots = (shot.prompt for shot in self.shots(unit))
        return self.task.system_prompt or "", self.task.preamble, *shots, unit.item.prompt

    def shots(self, unit: Unit) -> list[Example]:
        """The seed ranks the examples. Items share the first few, and so their cells."""
        question = unit.item.prompt, unit.item.choices
        others = (
            shot for shot in self._ranked[unit.seed] if (shot.prompt, shot.choices) != question
        )
        if len(shots := list(itertools.islice(others, self.task.shots))) < self.task.shots:
            raise InputError(
                f"{self.task.shots} shots need as many examples beside the item itself, "
                f"and there are {len(shots)}"
            )
        return shots
