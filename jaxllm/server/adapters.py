"""How clients choose an adapter: by `model`, as with vLLM, or by `lora`, as with llama.cpp."""

from jaxllm.server.fields import Fields
from jaxllm.server.options import Given
from jaxllm.server.refusal import Refusal


def chosen_adapter(body: Fields, model: str, adapters: list[str]) -> list[Given]:
    """The option `lora`, if the request sets it. The empty name is the model without any."""
    asked = body.get("model", str) or model
    if asked not in (model, *adapters) and adapters:  # With none, any name is the one model.
        raise unknown_model(model, adapters)
    by_model = [Given("model", "lora", asked)] if asked in adapters else []
    if not (lora := body.get("lora", (str, list))):
        return by_model
    name = lora if isinstance(lora, str) else _by_number(body, adapters)
    if by_model and name != asked:
        body.refuse("lora", f"chooses otherwise than the model {asked!r}")
    return [Given("lora", "lora", name)]


def unknown_model(model: str, adapters: list[str]) -> Refusal:
    others = f", with the adapters {', '.join(adapters)}" if adapters else ""
    return Refusal(f"the only model here is {model}{others}", "model", 404)


def _by_number(body: Fields, adapters: list[str]) -> str:
    names = set()
    for entry in body.each("lora"):
        if (number := entry.whole("id", 0, 2**30, len(adapters))) >= len(adapters):
            entry.refuse("id", "must be that of an adapter in GET /lora-adapters")
        if (scale := entry.get("scale", object, 0)) not in (0, 1):
            entry.refuse("scale", "can only be 0 or 1")
        names |= {adapters[number]} if scale else set()
    if len(names) > 1:
        body.refuse("lora", "can turn on only one adapter")
    return names.pop() if names else ""
