import numpy as np


def assert_equal(actual, expected, err_msg="", *, strict=False):
    """`==` on every element. NumPy's own check takes NaN on both sides for agreement."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, err_msg, strict=strict)
    assert actual.size and (actual == expected).all(), f"NaN, or nothing, was compared {err_msg}"
