import pytest

from tests.checkpoints.conftest import private_cache, saved  # noqa: F401


@pytest.fixture
def twins(saved, tmp_path):  # noqa: F811
    """Rows of 128 and of 192, which blocks of 128 do not divide."""
    from tests.formats.schemes import write_twins

    def write(scheme, family="llama", **options):
        sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 192}
        return write_twins(saved(family, layers=1, **sizes), tmp_path, scheme, **options)

    return write
