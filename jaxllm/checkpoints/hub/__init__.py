"""Hub names: `[org/]name[/folder or file.gguf][:TAG][@revision]`.

What is already in the hub's cache is opened as it is, with no request.
"""

import contextlib
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from jaxllm.checkpoints import huggingface
from jaxllm.checkpoints.hub.gguf_files import cached_file, download_file, find_file, list_models
from jaxllm.checkpoints.hub.repository import Repository, UnreachableError
from jaxllm.checkpoints.huggingface.quantization import MODELOPT_CONFIG, read_scheme
from jaxllm.checkpoints.reading import read_json
from jaxllm.checkpoints.tokenizers import TOKENIZER_FILES, TOOL_TEMPLATE
from jaxllm.checkpoints.tokenizers.vocab_json import MERGES, VOCAB
from jaxllm.errors import ModelError, argument
from jaxllm.models.families import model_config, text_settings

_PART = r"\w[\w.-]{0,200}"
_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?"
    # A lone word that ends as a file does is a file that is not there.
    rf"(?P<repo>{_PART}/{_PART}|(?!.*\.(?:gguf|json|model|safetensors|bin|pth)$){_PART})"
    rf"(?:/(?P<folder>(?:{_PART}/)*?{_PART}(?<!\.gguf))|/(?P<file>(?:{_PART}/)*{_PART}\.gguf))?/?"
    rf"(?::(?P<tag>{_PART}))?(?:@(?P<revision>{_PART}(?:/{_PART})*))?",
    re.ASCII,
)
_USUAL_TAGS = ("Q4_K_M", "Q8_0", None)  # llama.cpp's order; None is any file
_TEMPLATE, _TOKENIZER_SETTINGS = "chat_template.jinja", "tokenizer_config.json"
_SETTINGS = (
    *("generation_config.json", "special_tokens_map.json", _TEMPLATE, "chat_template.json"),
    TOOL_TEMPLATE,
    _TOKENIZER_SETTINGS,  # last, since `_complete_settings` takes it to stand for all
)

log = logging.getLogger("jaxllm")


def download(name: str, *, weights: bool, tokenizer: bool, progress: bool) -> Path:
    """The local file or folder for a hub name, holding at least the parts asked for."""
    match, hub = _parse(name, progress)
    cache, file, tag = replace(hub, cache_only=True), match["file"], match["tag"]
    if file:
        return cached_file(cache, file, weights) or download_file(hub, file, weights)
    if tag:
        found = _gguf(cache, [tag], weights) or _gguf(hub, [tag], weights)
    else:
        found = _best(cache, hub, weights, tokenizer)
    if not found:
        wanted = f"a {tag} file" if tag else "weights" if weights else "a tokenizer"
        files = ", ".join(list_models(hub)) if tag else ""
        hint = f"it has {files:.400}" if files else f"name a GGUF file as {hub}/FILE.gguf"
        raise ModelError(f"{name} is not a file, a folder or a hub model with {wanted}; {hint}")
    if not tag and found.is_file():
        log.info(f"taking {found.name}; {hub}:TAG takes another quantization")
    return found


def download_adapter(name: str, *, progress: bool) -> Path:
    _, hub = _parse(name, progress)
    if folder := _adapter(replace(hub, cache_only=True)) or _adapter(hub):
        return folder
    raise ModelError(
        f"{name} is not a folder or a hub repository with {huggingface.ADAPTER_CONFIG}"
    )


def _parse(name: str, progress: bool) -> tuple[re.Match[str], Repository]:
    if not (match := _NAME.fullmatch(name)) or (match["file"] and match["tag"]):
        raise ModelError(f"{name!r:.300} is not a file, a folder or a hub name such as org/name")
    folder = f"{match['folder']}/" if match["folder"] else ""
    return match, Repository(match["repo"], match["revision"] or "main", folder, progress)


def _best(cache: Repository, hub: Repository, weights: bool, tokenizer: bool) -> Path | None:
    """A model in transformers' layout, or else an adapter, or else a GGUF file."""
    found = _model(cache, weights, tokenizer)
    no_weights = all(map(cache.known_to_lack, huggingface.WEIGHT_FILES))
    if not found and (no_weights or cache.known_to_lack("config.json")):
        found = _adapter(cache) or _gguf(cache, _USUAL_TAGS[:1], weights)
    try:
        found = found or _model(hub, weights, tokenizer)
        return found or _adapter(hub) or _gguf(hub, _USUAL_TAGS, weights)
    except UnreachableError:
        if found := _adapter(cache) or _gguf(cache, _USUAL_TAGS, weights):
            return found
        raise


def _gguf(repository: Repository, tags: Sequence[str | None], weights: bool) -> Path | None:
    get = cached_file if repository.cache_only else download_file
    file = find_file(repository, tags)
    return get(repository, file, weights) if file else None


def _model(repository: Repository, weights: bool, tokenizer: bool) -> Path | None:
    """None if there is no model in transformers' layout or, in the cache, no whole one."""
    config = repository.fetch("config.json")
    if not weights:
        file = _tokenizer(repository)
        return file and file.parent
    if not config or not (main := next(filter(repository.has, huggingface.WEIGHT_FILES), None)):
        return None
    # These two refuse before gigabytes are downloaded.
    read_scheme(given := read_json(config), repository.fetch(MODELOPT_CONFIG))
    model_config(text_settings(given))
    if not tokenizer:
        _settings(repository)
    elif not _tokenizer(repository):
        if repository.cache_only:
            return None
        raise ModelError(
            f"{repository} has no tokenizer file; name one with {argument('tokenizer')}"
        )
    files = huggingface.shard_names(repository.require(main)) if main.endswith(".json") else [main]
    fetch = repository.fetch if repository.cache_only else repository.require
    return config.parent if all(map(fetch, files)) else None


def _adapter(repository: Repository) -> Path | None:
    if not (config := repository.fetch(huggingface.ADAPTER_CONFIG)):
        return None
    if repository.cache_only and not any(map(repository.has, huggingface.ADAPTER_WEIGHTS)):
        return None
    if not repository.cache_only:
        _text_files(repository)
    elif not _tokenizer(repository):  # PEFT fetches an adapter without its tokenizer and template
        _complete(repository, [*TOKENIZER_FILES, _TEMPLATE, _TOKENIZER_SETTINGS], _text_files)
    # The weights come last, so that an interrupted download is resumed.
    if not any(map(repository.fetch, huggingface.ADAPTER_WEIGHTS)):
        raise ModelError(f"the hub has no {huggingface.ADAPTER_WEIGHTS[0]} for {repository}")
    return config.parent


def _tokenizer(repository: Repository) -> Path | None:
    if not (name := next(filter(repository.has, TOKENIZER_FILES), None)):
        return None
    if name == VOCAB:
        repository.fetch("added_tokens.json")
        if not repository.fetch(MERGES):
            return None
    _settings(repository)
    path = repository.require(name)
    if repository.cache_only:
        _complete_settings(repository, path.parent)
    return path


def _settings(repository: Repository) -> None:
    for file in _SETTINGS:
        repository.fetch(file)


def _text_files(repository: Repository) -> None:
    if not _tokenizer(repository):
        _settings(repository)


def _complete_settings(cache: Repository, folder: Path) -> None:
    """Other programs share the cache, and some fetch a tokenizer without the files beside it."""
    has_template = (folder / "chat_template.json").exists() or "chat_template" in read_json(
        folder / _TOKENIZER_SETTINGS, optional=True
    )
    wanted = [_TOKENIZER_SETTINGS] if has_template else [_TOKENIZER_SETTINGS, _TEMPLATE]
    _complete(cache, wanted, _settings)


def _complete(cache: Repository, wanted: list[str], fetch: Callable[[Repository], None]) -> None:
    """Asks the hub if the cache neither has a wanted file nor knows that there is none."""
    hub = replace(cache, cache_only=False)
    missing = [x for x in wanted if not cache.has(x) and not cache.known_to_lack(x)]
    with contextlib.suppress(ModelError):
        if missing and hub.answers():
            fetch(hub)
            return
    if missing:
        log.warning(f"cannot fetch {missing[0]} for {hub}, so its chat template may be missing")
