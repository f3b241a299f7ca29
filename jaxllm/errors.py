"""The errors that users can cause. Each message is one line that names the cause."""

import contextlib
from collections.abc import Iterator


class JaxllmError(Exception):
    """Base class; the command line prints these without a traceback."""


class InputError(JaxllmError, ValueError):
    """A prompt, option, grammar or template that cannot be used."""

    def __init__(self, message: str = "", field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the option at fault, if it is one


class ModelError(JaxllmError):
    """A model that cannot be found, read or run."""


class CacheFileError(JaxllmError):
    """A prompt cache or saved conversation that cannot be read or written."""


class CacheFullError(JaxllmError):
    """A step that did not fit in the KV cache."""


@contextlib.contextmanager
def concerning(field: str) -> Iterator[None]:
    """Names that option as the cause of any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        error.field = field
        raise
