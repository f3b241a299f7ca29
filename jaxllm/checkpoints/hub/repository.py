"""One folder of a repository on the hub, or the part of it that the hub's cache holds.

Files are asked for by name, since mirrors often cannot list a repository. The hub's client is
imported on use, to keep it out of a start from local files.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from jaxllm.checkpoints.reading import first_line
from jaxllm.errors import ModelError


class UnreachableError(ModelError):
    """The hub did not answer."""


@dataclass
class Repository:
    name: str
    revision: str  # a commit from the first file on, since a branch may move between two
    folder: str  # empty, or ending in a slash
    progress: bool
    cache_only: bool = False

    def fetch(self, file: str) -> Path | None:
        """Downloads a file, or returns None if the repository does not have it."""
        found = self._cached(file) if self.cache_only else self._download(file)
        if not isinstance(found, str):
            return None
        self.revision = Path(found).parents[(self.folder + file).count("/")].name
        return Path(found)

    def require(self, file: str) -> Path:
        if path := self.fetch(file):
            return path
        raise ModelError(f"the hub has no {self.folder}{file} for {self.name}")

    def has(self, file: str) -> bool:
        return bool(self.fetch(file) if self.cache_only else self._download(file, dry_run=True))

    def known_to_lack(self, file: str) -> bool:
        """Whether the cache remembers that the hub has no such file."""
        return not isinstance(self._cached(file), str | None)

    def answers(self) -> bool:
        """Asks once, where a download would go on trying for half a minute."""
        from huggingface_hub import errors, file_exists

        try:
            file_exists(self.name, "config.json", revision=self.revision)
        except Exception as error:
            return isinstance(error, errors.HfHubHTTPError)
        return True

    def files(self) -> list[str] | None:
        """All in the folder and below it, or None if they cannot be listed."""
        from huggingface_hub import errors, list_repo_files, snapshot_download

        try:
            if self.cache_only:
                only_cached: dict[str, Any] = {"local_files_only": True, "ignore_patterns": "*"}
                root = Path(snapshot_download(self.name, revision=self.revision, **only_cached))
                paths = [str(x.relative_to(root)) for x in root.rglob("*") if x.is_file()]
            else:
                paths = list_repo_files(self.name, revision=self.revision)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, ValueError):
            return None  # asking for a file will tell why
        except Exception as error:
            raise self._unreachable(error) from error
        return sorted(x.removeprefix(self.folder) for x in paths if x.startswith(self.folder))

    @contextmanager
    def start_of(self, file: str, most: int) -> Iterator[IO[bytes]]:
        """Transfers little more than is read, and stores nothing."""
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status, utils

        url = hf_hub_url(self.name, self.folder + file, revision=self.revision)
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{most - 1}"}
        try:
            with get_session().stream("GET", url, headers=headers, timeout=60) as response:
                hf_raise_for_status(response)
                yield io.BufferedReader(_Chunks(response.iter_bytes()))
        except ModelError:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _cached(self, file: str) -> object:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            return try_to_load_from_cache(self.name, self.folder + file, revision=self.revision)
        except (errors.HFValidationError, OSError) as error:
            raise self._explained(error) from error

    def _download(self, file: str, dry_run: bool = False) -> object:
        from huggingface_hub import errors, hf_hub_download

        options: dict[str, Any] = {"revision": self.revision, "dry_run": dry_run}
        bar = None if self.progress else _HiddenBar
        try:
            return hf_hub_download(self.name, self.folder + file, tqdm_class=bar, **options)
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404:
                return None  # a mirror's answer, without the hub's error code
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> ModelError:
        from huggingface_hub import errors

        cause, name = error.__cause__ or error, self.name
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            message = f"{name} is gated: accept its terms on the hub, then run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{name} has no revision {self.revision}"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            message = f"{self} is not a file, a folder or a hub model that you have access to"
        elif status in (401, 403):
            message = (
                f"{self} is not a file or a folder, and the hub refused access (HTTP {status}); "
            )
            message += "check the name and your token"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            return self._unreachable(cause)
        else:
            message = f"cannot download {name}: {first_line(error)}"
        return ModelError(message)

    def _unreachable(self, cause: BaseException) -> UnreachableError:
        why = first_line(cause)
        return UnreachableError(f"cannot reach the hub, and {self} is not cached: {why}")

    def __str__(self) -> str:
        return f"{self.name}/{self.folder}".removesuffix("/")


class _HiddenBar(tqdm):
    def __init__(self, **_: Any) -> None:
        super().__init__(disable=True)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._current.readinto(buffer)):
            self._current = io.BytesIO(next(self._chunks, b""))
            count = self._current.readinto(buffer)
        return count
