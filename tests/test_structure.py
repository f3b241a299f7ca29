"""The layers and the public names."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxllm

PACKAGE = Path(jaxllm.__file__).parent
LAYERS = [
    *("__main__", "cli", "server", "evaluation", "finetune", "diagnostics"),
    *("__init__", "loading", "api", "engine", "options", "checkpoints", "files", "text"),
    *("steps", "sampling", "models", "kv", "kernels", "errors", "_version"),
]


def test_imports_point_down():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxllm"):
                for name in node.names:
                    target = f"{node.module}.{name.name}".split(".")[1]
                    assert LAYERS.index(target) >= LAYERS.index(layer), f"{path} imports {target}"


def test_every_public_name_exists():
    for module in (jaxllm, jaxllm.kv, jaxllm.sampling):
        assert all(hasattr(module, name) for name in module.__all__)


def test_the_engine_imports_nothing_heavy_that_it_does_not_use():
    heavy = "{'torch', 'transformers', 'gguf', 'llguidance', 'orbax', 'sentencepiece'}"
    code = f"import sys, jaxllm; jaxllm.load; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
