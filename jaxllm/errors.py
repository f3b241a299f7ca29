"""The errors that users can cause. Each message is one line that names the cause."""

import contextlib
from collections.abc import Callable, Iterator

_spellers: list[Callable[[str], str]] = []  # not for one thread only, since a server has several


class JaxllmError(Exception):
    """Base class; the command line prints these without a traceback."""

    def __init__(self, message: str = "", field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the option at fault, if it is one


class InputError(JaxllmError, ValueError):
    """A prompt, option, grammar or template that cannot be used."""


class PromptTooLong(InputError):
    """Clients such as LangChain know a full context only by the words "prompt is too long"."""


class ModelError(JaxllmError):
    """A model that cannot be found, read or run."""


class CacheFileError(JaxllmError):
    """A prompt cache or saved conversation that cannot be read or written."""


class CacheFullError(JaxllmError):
    """A step that did not fit in the KV cache."""


def argument(name: str, value: object = "", *, flag_too: bool = False) -> str:
    """A remedy in the caller's terms: `context=512` in Python, `--ctx-size 512` in a command.

    `flag_too` is for messages that programs may know by their flag.
    """
    if _spellers:
        return f"{_spellers[-1](name)} {value}".rstrip()
    flag = f"--{name.replace('_', '-')} {value}".rstrip()
    return f"{name}={value}" + (f" ({flag})" if flag_too else "")


@contextlib.contextmanager
def spelled_by(speller: Callable[[str], str]) -> Iterator[None]:
    """Inside, `argument` gives flags."""
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()


@contextlib.contextmanager
def concerning(field: str) -> Iterator[None]:
    """Names that option as the cause of any of our errors raised inside."""
    try:
        yield
    except JaxllmError as error:
        error.field = field
        raise


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    """Starts the message of any `InputError` raised inside with a file, a line or a label."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}", error.field) from error.__cause__
