"""The layers and the public names."""

import ast
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import jaxllm

PACKAGE = Path(jaxllm.__file__).parent
LAYERS = [
    "integrations",
    *("__main__", "__init__", "cli", "server", "evaluation", "finetune", "diagnostics"),
    *("loading", "api", "engine", "options", "checkpoints", "files", "text"),
    *("inside", "rollouts", "scoring", "steps", "sampling", "models", "kv", "kernels"),
    *("pytrees", "asserts", "tracing", "arrays", "deferred", "display", "errors", "_version"),
]


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxllm"):
                for name in node.names:
                    target = f"{node.module}.{name.name}".split(".")[1]
                    assert LAYERS.index(target) >= LAYERS.index(layer), f"{path} imports {target}"


def used_names(path):
    """The names that a file imports from jaxllm, or reads from any object."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxllm"):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "super()":
            yield node.attr


def defined_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else ""
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def test_no_module_uses_another_packages_underscored_name():
    files = {path: path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    own = defaultdict(set)
    for path, package in files.items():
        own[package] |= set(defined_names(path))
    public = {"_replace", "_asdict", "_fields", "_exit"}  # of a named tuple, and of `os`
    public |= {"_executable", "_unloaded_executable", "_params"}  # of JAX, in files/executables.py
    foreign = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path, package in files.items()
        for name in set(used_names(path)) - own[package] - public
        if name.startswith("_") and not name.endswith("__")
    ]
    assert not foreign


def test_the_scheduler_imports_no_jax():
    code = "import sys, jaxllm.engine.scheduler.scheduler; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_public_name_exists():
    for module in (jaxllm, jaxllm.kv, jaxllm.sampling):
        assert all(hasattr(module, name) for name in module.__all__)


def test_the_engine_imports_nothing_heavy_that_it_does_not_use():
    heavy = {"torch", "transformers", "gguf", "llguidance", "orbax", "sentencepiece"}
    heavy |= {"flax", "chex"}
    as_a_command = "import sys, jaxllm.pytrees; jaxllm.pytrees.with_flax = False"
    code = f"{as_a_command}; jaxllm.load; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.sweep
def test_a_program_that_uses_flax_can_serialize_our_pytrees():
    code = """
from jaxllm.kernels.matrix import Matrix
from flax import serialization
print(serialization.to_state_dict(Matrix({"low": 1}, "f32", 2)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "{'planes': {'low': 1}, 'master': None}\n"
