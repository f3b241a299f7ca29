import contextlib
import json
from pathlib import Path

import numpy as np
import pytest

from jaxllm.checkpoints.weights import planes_of
from jaxllm.errors import ModelError
from jaxllm.kernels.quantized import FORMATS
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


def dequantize(tensor):
    """Follows the table in `jaxllm.kernels.quantized`, one code's place at a time."""
    layout, planes = FORMATS[tensor.kind], tensor.planes
    at = np.arange(tensor.shape[-1])
    if layout.bits == 8:
        codes = planes["low"].view(np.int8).astype(np.int64)
    else:
        words = planes["low"][..., at // 32 * 4 + at % 16 // 4].astype(np.int64)
        codes = words >> (at % 4 * 8 + at % 32 // 16 * 4) & 15
    if extra := {5: 1, 6: 2}.get(layout.bits):
        run = 32 // extra
        words = planes["high"][..., at // run].astype(np.int64)
        codes |= (words >> (at % 4 * 8 + at % run // 4 * extra) & (2**extra - 1)) << 4

    def factor(coarse, fine):
        scale = planes[fine][..., at // layout.group] if fine in planes else 1
        return np.float32(planes[coarse][..., at // layout.block]) * np.float32(scale)

    values = factor("d", "scales") * np.float32(codes - layout.zero)
    return values - factor("dmin", "mins") if layout.has_mins else values
