"""Made-up conversations, whose rendering shows what a chat template does with real ones."""

from typing import Any

from jaxllm.errors import InputError
from jaxllm.text.template import ChatTemplate

CONTENT, THOUGHT = "probecontent", "probethought"
NAMES, KEYS = ("probe_tool", "other_tool"), ("probe_key", "second_key")
IDS = ("probeidaa", "probeidbb")
USER = {"role": "user", "content": "probequestion"}

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in KEYS},
    "required": [],
}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": x, "description": "A.", "parameters": _PARAMETERS}}
    for x in NAMES
]


def call(arguments: Any = None, index: int = 0) -> dict[str, Any]:
    function = {"name": NAMES[index], "arguments": {} if arguments is None else arguments}
    return {"id": IDS[index], "type": "function", "function": function}


class Prober:
    """Renders marked text, or nothing if the template refuses the conversation."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._rendered: dict[str, str] = {}

    def __call__(
        self, messages: list[Any], add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        inputs = {"messages": messages, "add_generation_prompt": add_generation_prompt, **variables}
        if (key := repr(inputs)) not in self._rendered:
            try:
                self._rendered[key] = self.template.marked(inputs)
            except InputError:
                self._rendered[key] = ""
        return self._rendered[key]
