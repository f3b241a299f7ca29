import pytest

from tests.support import set_burst


@pytest.fixture(scope="session")
def llm(load):
    return load()


@pytest.fixture(scope="session")
def alone(load):
    """alone(prompt, **options) runs by itself, from a cold cache, one step at a time."""
    solo = load()
    set_burst(solo.engine, 0)

    def run(prompt, **options):
        solo.engine.evict()
        [completion] = solo.generate([prompt], errors="return", **options)
        assert completion.cached_tokens == 0
        return completion

    return run
