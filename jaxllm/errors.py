"""The errors that users can cause. Each message is one line that names the cause."""


class JaxllmError(Exception):
    """Base class; the command line prints these without a traceback."""


class InputError(JaxllmError, ValueError):
    """A prompt, option, grammar or template that cannot be used."""


class ModelError(JaxllmError):
    """A model that cannot be found, read or run."""


class CacheFileError(JaxllmError):
    """A prompt cache or saved conversation that cannot be read or written."""


class CacheFullError(JaxllmError):
    """A step that did not fit in the KV cache."""
