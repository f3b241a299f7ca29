"""Hub names: `org/name`, `org/name@revision` and `org/name/file.gguf`.

Files are fetched by name, since mirrors often cannot list a repository. What is already in the
hub's cache is opened as it is, with no request and without importing the HTTP stack.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from jaxllm.checkpoints.gguf import split_names
from jaxllm.checkpoints.huggingface import INDEX, WEIGHTS, shard_names
from jaxllm.checkpoints.reading import first_line, read_json
from jaxllm.checkpoints.tokenizers import TOKENIZER_FILES
from jaxllm.errors import ModelError
from jaxllm.models.families import model_config, text_settings

_PART = r"\w[\w.-]*"
_NAME = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(?P<file>(/{_PART})+\.gguf)?(@(?P<revision>{_PART}(/{_PART})*))?",
    re.ASCII,
)
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_OPTIONAL = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOKENIZER_SETTINGS,  # last, since `_add_settings` takes it to stand for all
)


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str
    progress: bool

    def snapshot(self) -> Path | None:
        from huggingface_hub.constants import HF_HUB_CACHE

        root = Path(HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        try:
            commit = (root / "refs" / self.revision).read_text().strip()
        except (OSError, ValueError):
            commit = self.revision
        folder = root / "snapshots" / commit
        return folder if folder.is_dir() else None

    def at(self, snapshot: Path) -> "_Repository":
        """Held to one commit: files from a branch that has moved would land in another folder."""
        return replace(self, revision=snapshot.name)

    def fetch(self, file: str) -> Path | None:
        """Downloads a file, or returns None if the repository does not have it."""
        from huggingface_hub import errors, hf_hub_download, utils

        hidden = not self.progress and not utils.are_progress_bars_disabled()
        try:
            with _no_progress_bars() if hidden else nullcontext():
                return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404:
                return None  # a mirror's answer, without the hub's error code
            raise ModelError(self._explain(error)) from error

    def require(self, file: str) -> Path:
        if path := self.fetch(file):
            return path
        raise ModelError(f"the hub has no {file} for {self.name}")

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{self.name} is not a file, a folder or a hub model that you have access to"
        if status in (401, 403):
            return f"the hub refused access to {self.name} (HTTP {status}); check name and token"
        if isinstance(error, errors.LocalEntryNotFoundError):
            return f"cannot reach the hub, and {self.name} is not cached: {first_line(cause)}"
        return f"cannot download {self.name}: {first_line(error)}"


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils

    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def download(name: str, *, weights: bool, tokenizer: bool, progress: bool) -> Path:
    """The local file or folder for a hub name, holding at least the parts asked for."""
    match = _NAME.fullmatch(name)
    if not match:
        raise ModelError(f"{name!r} is not a file, a folder or a hub name of the form org/name")
    repository = _Repository(match["repo"], match["revision"] or "main", progress)
    if match["file"]:
        return _download_gguf(repository, match["file"][1:], weights)
    folder = repository.snapshot()
    if folder and _is_complete(folder, weights, tokenizer):
        if tokenizer:
            _add_settings(repository.at(folder), folder)
        return folder

    config = repository.fetch("config.json")
    if not config:
        raise ModelError(
            f"{name} is not a file, a folder or a hub model with a config.json; "
            f"a GGUF file on the hub is named as {repository.name}/FILE.gguf"
        )
    repository = repository.at(config.parent)
    if weights:
        model_config(text_settings(read_json(config)))  # refuse before downloading gigabytes
    # What `_is_complete` looks for comes last, so that an interrupted download is resumed.
    for file in _OPTIONAL:
        repository.fetch(file)
    if tokenizer and not any(repository.fetch(file) for file in TOKENIZER_FILES):
        raise ModelError(f"{name} has no tokenizer file; name one with --tokenizer")
    if weights and not repository.fetch(WEIGHTS):
        index = repository.fetch(INDEX)
        if not index:
            raise ModelError(f"{name} has no safetensors weights")
        for shard in shard_names(index):
            repository.require(shard)
    return config.parent


def _is_complete(folder: Path, weights: bool, tokenizer: bool) -> bool:
    needed = ["config.json"]
    if weights:
        needed += shard_names(folder / INDEX) if (folder / INDEX).exists() else [WEIGHTS]
    has_tokenizer = any((folder / file).exists() for file in TOKENIZER_FILES)
    return all((folder / file).exists() for file in needed) and (has_tokenizer or not tokenizer)


def _add_settings(repository: _Repository, folder: Path) -> None:
    """Other programs share the cache, and some fetch a tokenizer without the files beside it."""
    known_absent = folder.parents[1] / ".no_exist" / folder.name
    if any((place / _TOKENIZER_SETTINGS).exists() for place in (folder, known_absent)):
        return
    try:
        for file in _OPTIONAL:
            repository.fetch(file)
    except ModelError:
        logging.getLogger("jaxllm").warning(
            "cannot fetch %s for %s, so its chat template and end tokens may be missing",
            _TOKENIZER_SETTINGS,
            repository.name,
        )


def _download_gguf(repository: _Repository, file: str, weights: bool) -> Path:
    files = split_names(file) if weights else split_names(file)[:1]
    folder = repository.snapshot()
    if folder and all((folder / name).exists() for name in files):
        return folder / files[0]
    first = repository.require(files[0])
    repository = repository.at(first.parents[file.count("/")])
    for name in files[1:]:
        repository.require(name)
    return first
