import pytest


@pytest.fixture(scope="session")
def llm(load):
    return load()


@pytest.fixture(scope="session")
def alone(load):
    """alone(prompt, **options) runs by itself, from a cold cache, one step at a time."""
    solo = load()

    def run(prompt, **options):
        with solo._engine.locked() as stepper:
            stepper.burst = 0
            for row in range(stepper.pool.cache.sequences):
                stepper.pool.truncate(row, 0)
        [completion] = solo.generate([prompt], errors="return", **options)
        assert completion.cached_tokens == 0
        return completion

    return run
