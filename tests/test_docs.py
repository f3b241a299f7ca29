"""The examples in the docs run, and their links lead somewhere."""

import functools
import importlib
import re
from pathlib import Path

import pytest

import jaxllm
from jaxllm.cli import COMMANDS
from tests.test_public_surface import surface
from tests.tiers import tiered

ROOT = Path(__file__).resolve().parent.parent


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


# The examples that need a server run among its tests.
RUNNING = [x for x in PAGES if examples(x) and x not in ("docs/server.md", "docs/clients.md")]
SLOW = {
    f"docs/{name}.md"
    for name in ("evaluation", "inside", "moving", "pure-steps", "sampling", "training", "weights")
}


@pytest.mark.parametrize("page", tiered(RUNNING, set(RUNNING) - SLOW))
def test_examples_run(page, smollm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"llm": smollm}
    exec(examples(page), names)
    results = [x for x in names.values() if isinstance(x, jaxllm.Completion)]
    results += [next(x.samples()) for x in names.values() if isinstance(x, jaxllm.Run)]
    assert any(x.tokens for x in results)


def command_lines():
    for page in map(ROOT.joinpath, PAGES):
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            yield from re.findall(r"(?:^|[ '])jaxllm (.*)", block.replace("\\\n", ""), re.M)


def test_command_lines_use_real_commands_and_flags():
    known = surface()
    lines = list(command_lines())
    assert len(lines) > 20
    for line in lines:
        words = re.sub(r'"[^"]*"|\'[^\']*\'|#.*', "", line).rstrip("'").split()
        name = next(word for word in words if word in COMMANDS)
        if "harness" not in words:  # whose flags are the harness's own
            for flag in (word for word in words if re.match(r"--?[a-z]", word)):
                pattern = rf"jaxllm( {name}( \w+)?)?: (.* )?{flag}( |$)"
                assert any(re.match(pattern, entry) for entry in known), line


def test_links_resolve():
    for page in map(ROOT.joinpath, PAGES):
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_architecture_names_real_code():
    text, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "jaxllm"
    for path in re.findall(r"`([\w/]+(?:/|\.py))`", text):
        assert (package / path).exists(), path
    named = re.findall(r"`([\w.]+)`\s+\(`([\w/]+\.py)`\)", text)
    assert len(named) > 10
    for name, path in named:
        module = importlib.import_module("jaxllm." + path.removesuffix(".py").replace("/", "."))
        assert functools.reduce(getattr, name.split("."), module)
