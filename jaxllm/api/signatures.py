"""Shows the options that a method takes as `**options` to `help` and to tab completion."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Any, TypeVar

from jaxllm.options import OPTIONS, Option

Method = TypeVar("Method", bound=Callable[..., Any])


def takes_options(more: Mapping[str, Option] = {}) -> Callable[[Method], Method]:
    """Changes the method's signature and docstring, and not what it does."""

    def describe(method: Any) -> Any:
        signature, keywords, lines = inspect.signature(method), [], []
        *own, rest = signature.parameters.values()
        for name, option in {**more, **OPTIONS}.items():
            default = None if option.default is MISSING else option.default
            keywords.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            )
            lines += textwrap.wrap(f"{name}: {option.help}", 88, subsequent_indent="    ")
        method.__signature__ = signature.replace(parameters=[*own, *keywords, rest])
        listed = textwrap.indent("\n".join(lines), "    ")
        method.__doc__ = f"{inspect.getdoc(method)}\n\nOptions:\n{listed}"
        return method

    return describe
