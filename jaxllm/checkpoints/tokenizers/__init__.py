"""A tokenizer file, together with what the files beside it say of special tokens and chat."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxllm.checkpoints.reading import leading_bytes, parsing, read_json, read_text
from jaxllm.checkpoints.tokenizers.end_tokens import CONTROL_ENDS, DOCUMENT_ENDS, turn_ends
from jaxllm.checkpoints.tokenizers.tekken import TEKKEN, read_tekken
from jaxllm.checkpoints.tokenizers.tokenizer_model import read_tokenizer_model
from jaxllm.checkpoints.tokenizers.vocab_json import MERGES, VOCAB, read_vocab_json
from jaxllm.checkpoints.tokenizers.vocabularies import wrap_texts
from jaxllm.errors import ModelError, argument
from jaxllm.models.families import text_settings
from jaxllm.text.tokenizer import Tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", TEKKEN, VOCAB)  # the best first
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "special")
_PROBES = ("It's 12345.6, I'LL say:\n\n  e\u0301 CamelCase \u65e5\u672c!", " a")


def find_tokenizer_file(*folders: Path) -> Path:
    for path in (folder / name for folder in folders for name in TOKENIZER_FILES):
        if path.exists():
            return path
    raise ModelError(
        f"{folders[0]} has no {', '.join(TOKENIZER_FILES[:-1])} or {VOCAB}; "
        f"name a tokenizer with {argument('tokenizer', flag_too=True)}"
    )


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    with parsing(path, "as a tokenizer"):
        return tokenizers.Tokenizer.from_str(read_text(path))


def read_tokenizer(path: Path, model_folder: Path | None = None) -> Tokenizer:
    """Each settings file is taken from beside `path` or, failing that, from `model_folder`."""
    files = _SettingsFiles(path.parent, model_folder or path.parent)
    settings = files.read("special_tokens_map.json") | files.read("tokenizer_config.json")
    with parsing(files.find("tokenizer_config.json"), "as tokenizer settings"):
        if path.name in (VOCAB, MERGES):
            return _from_vocab_json(path.parent, settings, files)
        if path.match("*tekken*.json"):
            bare = read_tekken(path)
        elif path.suffix == ".json" or leading_bytes(path).startswith(b"{"):
            return _from_tokenizer_json(path, settings, files)
        else:
            bare = read_tokenizer_model(path)
        if not settings and bare.chat_template:
            return bare
        _add_tokens(bare.backend, _listed_tokens(settings))
        if not settings.get("add_bos_token", True):
            wrap_texts(bare.backend, first=None)
        return _describe(bare.backend, bare.special_tokens | settings, files)


def adapted_tokenizer(base: Tokenizer, folder: Path) -> Tokenizer:
    """With whatever an adapter's folder has of its own: vocabulary, chat template, end tokens."""
    if any((folder / name).exists() for name in TOKENIZER_FILES):
        own = read_tokenizer(find_tokenizer_file(folder))
    else:
        files = _SettingsFiles(folder)
        settings = files.read("special_tokens_map.json") | files.read("tokenizer_config.json")
        with parsing(files.find("tokenizer_config.json"), "as tokenizer settings"):
            own = _describe(base.backend, {"eos_token": ""} | base.special_tokens | settings, files)
    # Trainers save the base's tokenizer again, in other words. That must not change a fingerprint.
    same = own.backend is base.backend or (
        own.vocab_size == base.vocab_size
        and own.same_vocabulary(base)
        and all(own.encode(text) == base.encode(text) for text in _PROBES)
        and own.special_ids.keys() <= base.special_ids.keys()
    )
    return Tokenizer(
        base.backend if same else own.backend,
        end_tokens=base.end_tokens | own.end_tokens,
        special_tokens=base.special_tokens | own.special_tokens,
        chat_template=own.chat_template or base.chat_template,
        tool_template=(own if own.chat_template else base).tool_template,
        former_identity=base.former_identity or (None if same else base.identity),
    )


class _SettingsFiles:
    def __init__(self, *folders: Path) -> None:
        self._folders = folders

    def find(self, name: str) -> Path:
        paths = [folder / name for folder in self._folders]
        return next((path for path in paths if path.exists()), paths[0])

    def read(self, name: str) -> dict[str, Any]:
        return read_json(self.find(name), optional=True)


def _from_tokenizer_json(
    path: Path, settings: Mapping[str, Any], files: _SettingsFiles
) -> Tokenizer:
    """Fine-tuning often adds its tokens to `tokenizer_config.json` alone."""
    backend, settings_file = read_tokenizer_json(path), files.find("tokenizer_config.json")
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = _listed_tokens(settings) if settings_file.parent == path.parent else {}
    if not (missing := {id: x for id, x in listed.items() if x.content not in present}):
        return _describe(backend, settings, files)
    former_identity = Tokenizer(backend, end_tokens=()).identity
    try:
        _add_tokens(backend, missing)
    except ValueError as error:
        logging.getLogger("jaxllm").warning(
            "%s: %s, so it and those after it are split as text", settings_file, error
        )
    return _describe(backend, settings, files, former_identity)


def _from_vocab_json(folder: Path, settings: Mapping[str, Any], files: _SettingsFiles) -> Tokenizer:
    backend = read_vocab_json(folder, settings, files.read("config.json").get("model_type"))
    older = read_json(folder / "added_tokens.json", optional=True)
    added = {id: tokenizers.AddedToken(text, normalized=False) for text, id in older.items()}
    _add_tokens(backend, added | _listed_tokens(settings))
    settings = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>") | dict(settings)
    named = [*map(settings.get, _SPECIAL_NAMES), *(settings.get("additional_special_tokens") or ())]
    whole = {x.content for x in backend.get_added_tokens_decoder().values() if x.special}
    texts = [text for text in map(_content, named) if text and text not in whole]
    backend.add_special_tokens([text for text in texts if backend.token_to_id(text) is not None])
    if settings.get("add_bos_token") and (bos := _content(settings["bos_token"])):
        wrap_texts(backend, first=backend.token_to_id(bos))
    return _describe(backend, settings, files)


def _listed_tokens(settings: Mapping[str, Any]) -> dict[int, tokenizers.AddedToken]:
    return {
        int(id): tokenizers.AddedToken(
            token["content"],
            normalized=False,
            **{flag: token.get(flag, False) for flag in _ADDED_TOKEN_FLAGS},
        )
        for id, token in (settings.get("added_tokens_decoder") or {}).items()
    }


def _add_tokens(backend: tokenizers.Tokenizer, tokens: Mapping[int, tokenizers.AddedToken]) -> None:
    """Each must have its id already, or be next in line for it."""
    size = backend.get_vocab_size()
    for id, token in sorted(tokens.items()):
        present = backend.token_to_id(token.content)
        if id != (size if present is None else present):
            raise ValueError(f"the added token {token.content!r} cannot have the id {id}")
        backend.add_tokens([token])
        size += present is None


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _describe(
    backend: tokenizers.Tokenizer,
    settings: Mapping[str, Any],
    files: _SettingsFiles,
    former_identity: str | None = None,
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
        if (text := _content(token)) is not None:
            special[name] = text

    jinja = files.find("chat_template.jinja")
    template = read_text(jinja) if jinja.exists() else _template(settings)
    template = template or _template(files.read("chat_template.json"))

    for_tools = files.find(TOOL_TEMPLATE)
    tool_template = read_text(for_tools) if for_tools.exists() else _template(settings, "tool_use")

    names = turn_ends(template or "")
    if "eos_token" in special:
        names.append(special["eos_token"])
    else:
        names += [*CONTROL_ENDS, *DOCUMENT_ENDS, *turn_ends(backend.get_vocab())]
    named = [id for name in names if (id := backend.token_to_id(name)) is not None]
    return Tokenizer(
        backend,
        end_tokens=listed("eos_token") + named,
        special_tokens=special,
        chat_template=template,
        tool_template=tool_template,
        former_identity=former_identity,
    )


def _template(settings: Mapping[str, Any], name: str = "default") -> str | None:
    given = settings.get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    template = {entry["name"]: entry["template"] for entry in listed}.get(name)
    return template if isinstance(template, str) else None
