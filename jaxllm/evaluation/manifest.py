"""What a run was made from, and how two runs differ in that."""

import dataclasses
import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import jax

from jaxllm._version import __version__
from jaxllm.api import LLM
from jaxllm.evaluation.task import Task

FORMAT, VERSION = "jaxllm-run", 2
# Runs that agree in these have the same records. The rest of a manifest is for its reader.
DECIDING = ("model", "data", "task")

Manifest = dict[str, Any]


def describe_job(
    task: Task, count: int, files: Mapping[str, bytes], split: Sequence[int]
) -> Manifest:
    """The part of a manifest that needs no model. `files` hold its items and examples."""
    hashes = {name.removesuffix(".jsonl"): sha256(content) for name, content in files.items()}
    return {
        "format": FORMAT,
        "version": VERSION,
        "data": {"items": hashes["items"], "count": count, "examples": hashes.get("examples")},
        "task": dataclasses.asdict(task),
        "split": list(split),
    }


def describe_model(llm: LLM, task: Task, load_settings: Mapping[str, Any]) -> Manifest:
    """The other part. `load_settings` tell a replay how the model was loaded."""
    llm.engine.notice_edits()
    inputs = llm.engine.inputs
    identity = inputs.identity_for(task.sampling)
    template = [inputs.template.source, llm.tokenizer.special_tokens] if task.chat else None
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "tokenizers")}
    return {
        "model": {
            **identity.to_json(),
            "chat_template": template and sha256(json.dumps(template, sort_keys=True).encode()),
            "end_tokens": sorted(llm.tokenizer.end_tokens),
            "context": llm.context,
            "release": __version__,
        },
        "fingerprint": identity.fingerprint,
        "load": dict(load_settings),
        "versions": {"jaxllm": __version__, "python": platform.python_version(), **libraries},
        "machine": {
            "system": f"{platform.system()} {platform.machine()}",
            "device": jax.local_devices()[0].device_kind,
        },
    }


def differences(
    first: Mapping[str, Any], second: Mapping[str, Any], sections: Sequence[str] = DECIDING
) -> dict[str, str]:
    """By its dotted name, each field that differs, with its two values."""
    ours, theirs = (_flat({name: _section(x, name) for name in sections}) for x in (first, second))
    return {
        name: f"{name} ({_shown(ours.get(name))} against {_shown(theirs.get(name))})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _section(manifest: Mapping[str, Any], name: str) -> Any:
    """A task gets the defaults of the options that have been added since it was stored."""
    return vars(Task.parse(manifest[name])) if name == "task" else manifest[name]


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in tree.items():
        path = prefix + name
        fields |= _flat(value, f"{path}.") if isinstance(value, Mapping) else {path: value}
    return fields


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 48 else f"{text[:22]}...{text[-22:]}"
