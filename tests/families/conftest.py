import functools

import pytest

from scripts.bench import converter
from tests.families.catalog import CATALOG


@pytest.fixture(scope="package")
def as_gguf(tiny, tmp_path_factory):
    """as_gguf(name, file_type) is the file that llama.cpp's converter makes of a tiny model."""
    if not converter.source():
        pytest.skip(converter.MISSING)
    with converter.Converter() as process:

        @functools.cache
        def convert(name, file_type="ALL_F32"):
            path = tmp_path_factory.mktemp(name) / "model.gguf"
            return process.convert(tiny(name), path, file_type, **CATALOG[name].gguf)

        yield convert
