import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import pytest

from tests.parallel import jobs


def _start_with_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    jobs.be_thrifty()


@pytest.fixture(scope="package")
def on_four_devices():
    """Calls a function in a process of its own, since JAX fixes its devices when it starts."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start_with_four_devices) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result(600)
