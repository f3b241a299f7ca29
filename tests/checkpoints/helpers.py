import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from jaxllm.checkpoints.weights import planes_of
from jaxllm.errors import ModelError
from tests.equality import assert_equal

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


@contextlib.contextmanager
def refused(match, kind=ModelError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if k not in without}))


def wikitext():
    path = Path(__file__).resolve().parents[3] / "shared" / "data" / "wikitext-2-test.txt"
    if not path.exists():
        pytest.skip("WikiText-2 is not in ../shared/data")
    return path.read_text(encoding="utf-8")


def assert_same_model(actual, expected):
    assert actual.config == expected.config
    for name in expected.config.tensor_shapes():
        mine, theirs = planes_of(actual.read(name)), planes_of(expected.read(name))
        assert mine.keys() == theirs.keys(), name
        for plane in theirs:
            assert_equal(np.float64(mine[plane]), np.float64(theirs[plane]), name)
