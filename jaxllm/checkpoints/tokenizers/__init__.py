"""A tokenizer file, together with what the files beside it say of special tokens and chat."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.checkpoints.reading import leading_bytes, parsing, read_json, read_text
from jaxllm.checkpoints.tokenizers.tokenizer_model import read_tokenizer_model
from jaxllm.checkpoints.tokenizers.vocabularies import wrap_texts
from jaxllm.errors import ModelError
from jaxllm.models.families import text_settings
from jaxllm.text.tokenizer import Tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model")
# Many chat models list only the end of a document, and would write on past the end of their turn.
TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_USUAL_ENDS = ("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", *TURN_ENDS)
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "special")
_BEFORE_JSON = codecs.BOM_UTF8 + codecs.BOM_UTF16 + b"\0 \t\r\n"  # in any order


def find_tokenizer_file(*folders: Path) -> Path:
    for path in (folder / name for folder in folders for name in TOKENIZER_FILES):
        if path.exists():
            return path
    names = " or ".join(TOKENIZER_FILES)
    raise ModelError(f"{folders[0]} has no {names}; name one with --tokenizer")


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    with parsing(path, "as a tokenizer"):
        return tokenizers.Tokenizer.from_str(read_text(path))


def read_tokenizer(path: Path, model_folder: Path | None = None) -> Tokenizer:
    """Each settings file is taken from beside `path` or, failing that, from `model_folder`."""
    files = _SettingsFiles(path.parent, model_folder or path.parent)
    settings = files.read("special_tokens_map.json") | files.read("tokenizer_config.json")
    is_json = leading_bytes(path).lstrip(_BEFORE_JSON).startswith(b"{")
    with parsing(files.find("tokenizer_config.json"), "as tokenizer settings"):
        if is_json:
            return _describe(read_tokenizer_json(path), settings, files)
        bare = read_tokenizer_model(path)
        if not settings:
            return bare
        _extend(bare.backend, settings)
        return _describe(bare.backend, bare.special_tokens | settings, files)


class _SettingsFiles:
    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def find(self, name: str) -> Path:
        paths = [folder / name for folder in self._folders]
        return next((path for path in paths if path.exists()), paths[0])

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.find(name), optional=True)


def _extend(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Adds what a `tokenizer.json` would hold and a `tokenizer.model` does not."""
    added = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    for id, token in sorted(added.items()):
        flags = {flag: token.get(flag, False) for flag in _ADDED_TOKEN_FLAGS}
        backend.add_tokens([tokenizers.AddedToken(token["content"], normalized=False, **flags)])
        if backend.token_to_id(token["content"]) != id:
            raise ValueError(f"the added token {token['content']!r} cannot have the id {id}")
    if not settings.get("add_bos_token", True):
        wrap_texts(backend, first=None)


def _describe(
    backend: tokenizers.Tokenizer, settings: Mapping[str, Any], files: _SettingsFiles
) -> Tokenizer:
    model = files.read("config.json")
    sources = [files.read("generation_config.json"), model, text_settings(model)]

    def listed(name: str) -> list[int]:
        values = [source.get(f"{name}_id") for source in sources]
        ids = [id for value in values for id in (value if isinstance(value, list) else [value])]
        return [i for i in ids if isinstance(i, int) and 0 <= i < 2**31 and backend.id_to_token(i)]

    special = {}
    for name in _SPECIAL_NAMES:
        token = settings.get(name, next(map(backend.id_to_token, listed(name)), None))
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str):
            special[name] = token

    jinja = files.find("chat_template.jinja")
    template = read_text(jinja) if jinja.exists() else _template(settings)
    template = template or _template(files.read("chat_template.json"))

    names = [special["eos_token"]] if "eos_token" in special else list(_USUAL_ENDS)
    names += [end for end in TURN_ENDS if end in (template or "")]
    named = [id for name in names if (id := backend.token_to_id(name)) is not None]
    return Tokenizer(
        backend,
        end_tokens=listed("eos_token") + named,
        special_tokens=special,
        chat_template=template,
    )


def _template(settings: Mapping[str, Any]) -> str | None:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None
