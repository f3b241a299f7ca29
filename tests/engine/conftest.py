import functools

import pytest

import jaxllm
from tests.core import test_toy_family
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


@pytest.fixture(scope="session")
def stateful(tiny, tmp_path_factory):
    """stateful(name, **arguments) has a context that outgrows a window and a block of keys.

    "toy" has a recurrent state, a sliding window and two head sizes. With no rows for snapshots
    beyond the slots' own, its samplers have the shapes of other tests'.
    """
    toy = functools.cache(
        lambda name: test_toy_family.save(
            test_toy_family.HEAD_SIZES[name], tmp_path_factory.mktemp("toy")
        )
    )
    toys = {"toy": "hybrid", "toy-recurrent": "recurrent"}

    def new(name="toy", bursts=False, **arguments):
        folder = toy(toys[name]) if name in toys else tiny(name)
        recurrent = name in (*toys, "qwen3.5")
        arguments = {"context": 256} | ({"snapshot_memory": 0} if recurrent else {}) | arguments
        if arguments.get("draft") in toys:
            arguments["draft"] = toy(toys[arguments["draft"]])
        llm = jaxllm.load(folder, progress=False, **arguments)
        if not bursts:
            set_burst(llm.engine, 0)
        return llm

    return new
