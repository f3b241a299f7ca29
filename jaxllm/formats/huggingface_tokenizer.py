"""A tokenizer together with what the files beside it say of special tokens and chat."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.formats.reading import parsing, read_json, read_text
from jaxllm.models.families import text_settings
from jaxllm.text.tokenizer import Tokenizer

SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
# Many chat models list only the end of a document, and would write on past the end of their turn.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    with parsing(path, "as a tokenizer"):
        return tokenizers.Tokenizer.from_str(read_text(path))


def describe(backend: tokenizers.Tokenizer, *folders: Path) -> Tokenizer:
    """Each settings file is taken from the first of `folders` that has it."""

    def find(name: str) -> Path:
        return next((f / name for f in folders if (f / name).exists()), folders[0] / name)

    def read(name: str) -> dict[str, Any]:
        return read_json(find(name), optional=True)

    settings = read("special_tokens_map.json") | read("tokenizer_config.json")
    model = read("config.json")
    sources = [read("generation_config.json"), model, text_settings(model)]

    special = {}
    for name in SPECIAL_NAMES:
        ids = [id for source in sources for id in _token_ids(source.get(f"{name}_id"))]
        token = settings.get(name, backend.id_to_token(ids[0]) if ids else None)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            special[name] = token

    jinja = find("chat_template.jinja")
    template = read_text(jinja) if jinja.exists() else _template(settings)
    template = template or _template(read("chat_template.json"))

    ends = {id for source in sources for id in _token_ids(source.get("eos_token_id"))}
    names = [special.get("eos_token"), *(end for end in TURN_ENDS if end in (template or ""))]
    ends |= {id for name in names if name and (id := backend.token_to_id(name)) is not None}
    return Tokenizer(
        backend, end_tokens=sorted(ends), special_tokens=special, chat_template=template
    )


def _token_ids(value: Any) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [id for id in values if isinstance(id, int) and 0 <= id < 2**31]


def _template(settings: Mapping[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None
