import functools
import shutil

import pytest

from tests import tiny_models


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keeps packed weights out of the user's cache, while hub models still come from it."""
    import huggingface_hub.constants  # noqa: F401 (fixes the hub's paths on import)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Saves a tiny model once. Tests must leave its folder as it is."""

    @functools.cache
    def save(name, **settings):
        return tiny_models.save(name, tmp_path_factory.mktemp(name), **settings)

    return save


@pytest.fixture
def folder(saved, tmp_path):
    """A tiny Llama that a test may damage."""
    return shutil.copytree(saved("llama"), tmp_path / "llama")
