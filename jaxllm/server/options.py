"""From a request's fields to the library's options, in the spellings that clients use."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxllm.errors import InputError, JaxllmError
from jaxllm.options import CHAT_OPTIONS, GRAMMAR_KINDS, OPTIONS
from jaxllm.sampling.params import stage_names
from jaxllm.server.fields import Fields
from jaxllm.server.refusal import Refusal, blamed

ANY_OBJECT = {"type": "object"}
# vLLM has each of these as `guided_NAME`, and as NAME in `structured_outputs`.
_GUIDES = {"json": "json_schema", "regex": "regex", "grammar": "grammar", "choice": "regex"}


class Given(NamedTuple):
    """An option, and the field that it came from."""

    field: str
    option: str
    value: Any


def given(fields: Fields, **options: str) -> list[Given]:
    """Each of these fields that is there, as the option that it sets."""
    return [
        Given(fields.name(key), option, value)
        for key, option in options.items()
        if (value := fields.get(key, object)) is not None
    ]


def given_options(body: Fields, chat: bool = False) -> list[Given]:
    """What every route takes. Where several fields set one option, the last of the list wins."""
    served = {
        field: name
        for name, option in OPTIONS.items()
        for field in (name, *option.aliases)
        if option.served and (chat or name not in CHAT_OPTIONS)
    }
    spelled = [*given(body, **served), *_guides(body)]
    return [plain for each in spelled for plain in _plain(body, each)]


def as_settings(options: list[Given]) -> dict[str, Any]:
    """Keywords for the library. A second constraint would otherwise replace the first unseen."""
    constraints = [x.field for x in options if x.option in GRAMMAR_KINDS]
    if len(constraints) > 1:
        first, second = constraints[:2]
        raise Refusal(f"{second} cannot be used together with {first}", second)
    return {option: value for _, option, value in options}


@contextlib.contextmanager
def blaming_option(options: list[Given], otherwise: str | None = None) -> Iterator[None]:
    """Refuses a bad option under the name of the field that set it, and the rest `otherwise`."""
    try:
        yield
    except JaxllmError as error:
        suspects = GRAMMAR_KINDS if error.field in GRAMMAR_KINDS else [error.field]
        unset = error.field if error.field in OPTIONS else otherwise or error.field
        fields = [unset, *(x.field for x in options if x.option in suspects)]
        raise blamed(error, fields[-1]) from None


def _guides(body: Fields) -> Iterator[Given]:
    structured = body.inner("structured_outputs", {})
    structured.refuse_any("structural_tag")
    if structured.get("json_object", bool):
        yield Given(structured.name("json_object"), "json_schema", ANY_OBJECT)
    for fields, prefix in (body, "guided_"), (structured, ""):
        for kind, option in _GUIDES.items():
            key = prefix + kind
            if (value := fields.get(key, object)) is not None:
                value = _any_of(fields, key) if kind == "choice" else value
                yield Given(fields.name(key), option, value)


def _any_of(fields: Fields, key: str) -> str:
    choices = fields.get(key, list)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        fields.refuse(key, "must be a list of texts, and not empty")
    return "|".join(map(re.escape, choices))


def _plain(body: Fields, each: Given) -> list[Given]:
    """Reads the values that llama.cpp's clients send by default as llama.cpp does."""
    field, option, value = each
    match option, value:
        case "grammar", "":
            return []
        case "max_tokens", -2 if field == "n_predict":  # until the context fills
            return [Given(field, option, -1), Given(field, "context_shift", False)]
        case "stop", str() | list():
            value = [x for x in ([value] if isinstance(value, str) else value) if x != ""]
        case "seed", int() if value < -1:  # -1 is any seed, and the rest wrap around
            value %= 2**32
        case "temperature", int() | float() if value < 0:
            value = 0
        case "chat_template_kwargs", dict():  # null is absent here too
            value = {name: x for name, x in value.items() if x is not None}
        case "reasoning_format", "deepseek-legacy":
            value = "deepseek"
        case "samplers", str() | list():
            value = _known_samplers(body, value)
    return [Given(field, option, value)]


def _known_samplers(body: Fields, names: str | list[Any]) -> list[str]:
    """Text is names between semicolons, or a letter for each."""
    if isinstance(names, str):
        with contextlib.suppress(InputError):
            return list(stage_names(names))
        names = names.split(";") if ";" in names else list(names)
    known: list[str] = []
    for name in names:
        try:
            known += stage_names(str(name))
        except InputError:
            body.pass_over(f"the sampler {name!r:.80}")
    return known
