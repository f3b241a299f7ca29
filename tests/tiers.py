import pytest


def tiered(cases, default):
    """Parameters of which only those in `default` always run. The others are sweeps."""
    assert all(case in cases for case in default)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in default else pytest.mark.sweep,
        )
        for case in cases
    ]
