"""The flags of a pasted llama.cpp command that have another spelling here, or no meaning."""

import logging
import re
from collections import deque

import click

_SPELLINGS = {
    "-hf -hfr --hf-repo": "-hf",
    "-hff --hf-file": "-hff",
    "-hfd -hfrd --hf-repo-draft": "-hfd",
    "-ub --ubatch-size": "-ub",
    "-ngl --gpu-layers --n-gpu-layers": "-ngl",
    "-ctk --cache-type-k": "-ctk",
    "-ctv --cache-type-v": "-ctv",
    "-fa --flash-attn": "-fa",
    "-i --interactive -if --interactive-first -cnv --conversation": "-i",
    "--jinja": "--jinja",
}
_FOREIGN = {spelling: flag for words, flag in _SPELLINGS.items() for spelling in words.split()}
_SAME_SETTING = {"-hf": "-m", "-hfd": "-md", "-ctk": "--cache-type", "-ctv": "--cache-type"}
_SWITCHES = ("-fa", "-i", "--jinja")
_FLASH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0", "-1")
_WITHOUT_EFFECT = {
    "-ngl": "the whole model runs on JAX's default device (JAX_PLATFORMS=cpu keeps it off a GPU)",
    "-fa": "each back end has one attention kernel",
    "-i": "`jaxllm chat` is always interactive, and no other command is",
    "--jinja": "chat templates are always Jinja",
}
# From the least precise to the most, each with the nearest of ours.
_CACHE_TYPES = dict.fromkeys(("q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1", "q8_0"), "q8_0")
_CACHE_TYPES |= {name: name for name in ("bf16", "f16", "f32")}

log = logging.getLogger("jaxllm")


def translate(params: list[click.Parameter], arguments: list[str]) -> list[str]:
    """The arguments in this command's own flags."""
    known = {spelling: param for param in params for spelling in param.opts}
    runs_a_model, words, kept, given = "--cache-type" in known, deque(arguments), [], {}
    while words:
        word = words.popleft()
        flag = _FOREIGN.get(word)
        if word in known:
            has_value = words and not getattr(known[word], "is_flag", False)
            kept += [word, words.popleft()] if has_value else [word]
        elif flag and (runs_a_model or (flag in ("-hf", "-hff") and "-m" in known)):
            if flag not in _SWITCHES and not words:
                raise click.UsageError(f"{word} needs a value")
            has_value = flag not in _SWITCHES or (
                flag == "-fa" and words and words[0] in _FLASH_VALUES
            )
            given[flag] = words.popleft() if has_value else ""
        elif re.fullmatch(r"-[a-z][a-z-]+", word):
            raise click.NoSuchOption(word)  # click would read -rea as the stop string "ea"
        else:
            kept.append(word)
    for flag, own in _SAME_SETTING.items():
        if flag in given and any(x.partition("=")[0] in known[own].opts for x in kept):
            raise click.UsageError(f"give either {flag} or {own}")
    return kept + _own_flags(given)


def _own_flags(given: dict[str, str]) -> list[str]:
    for flag, reason in _WITHOUT_EFFECT.items():
        if flag in given:
            log.info(f"{flag} has no effect: {reason}")
    if "-hff" in given:
        if "-hf" not in given:
            raise click.UsageError("-hff names a file in the repository of -hf, which is missing")
        given["-hf"] = f"{given['-hf'].partition(':')[0]}/{given['-hff']}"
    own = {"-m": given.get("-hf"), "-md": given.get("-hfd"), "-b": given.get("-ub")}
    if "-ctk" in given or "-ctv" in given:
        own["--cache-type"] = _cache_type(given.get("-ctk", "f16"), given.get("-ctv", "f16"))
    return [word for flag, value in own.items() if value is not None for word in (flag, value)]


def _cache_type(keys: str, values: str) -> str:
    if unknown := {keys, values} - _CACHE_TYPES.keys():
        raise click.UsageError(f"a cache type is {', '.join(_CACHE_TYPES)}, not {min(unknown)!r}")
    chosen = _CACHE_TYPES[max(keys, values, key=list(_CACHE_TYPES).index)]
    if not keys == values == chosen:
        log.info(
            f"keys and values share one type, of 8 bits or more: "
            f"taking {chosen} for -ctk {keys} -ctv {values}"
        )
    return chosen
