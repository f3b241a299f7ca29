import functools
import gc
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Tests check the CPU unless told otherwise, and so never wake an accelerator's runtime by chance.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Test processes that run side by side have a core each, and more threads would only spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest
from hypothesis import settings

import jaxllm
from jaxllm import loading
from jaxllm.engine.runner.maps import count_maps
from jaxllm.kernels.cpu import library
from tests import tiny_models
from tests.browser import browser, new_tab, profile  # noqa: F401
from tests.parallel import jobs

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
loading.use_compilation_cache()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked as sweeps")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("sweep")])
        items[:] = [x for x in items if not x.get_closest_marker("sweep")]


def shared_file(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"the outside test data ../shared/data/{name} is absent")
    return SHARED_DATA / name


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A test run in the background inherits a SIGINT that is ignored, and would hand it down."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def one_thread_each():
    if "PYTEST_XDIST_WORKER" in os.environ and library.PATH.exists():
        library.set_threads(1)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Sooner than the engine would do it, in the middle of a test that counts compilations."""
    if sys.platform == "linux" and count_maps() > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name, **settings) is the folder of a tiny random-weight model."""

    @functools.cache
    def folder(name="llama", **settings):
        return tiny_models.save(name, tmp_path_factory.mktemp(name), **settings)

    return folder


@pytest.fixture(scope="session")
def load(tiny):
    """load(name, **arguments) is a tiny model with an engine of its own, and so a cold cache."""

    def new(name="llama", context=64, **arguments):
        return jaxllm.load(tiny(name), context=context, progress=False, **arguments)

    return new


@pytest.fixture(scope="session")
def smollm():
    return jaxllm.load(SMOLLM, context=512, progress=False)


@pytest.fixture(scope="session")
def llama_cpp():
    module = pytest.importorskip("llama_cpp", reason="llama-cpp-python is in the bench extra")
    # Its own logger fails on messages that llama.cpp cuts inside a character.
    silence = module.llama_log_callback(lambda *_: None)
    module.llama_log_set(silence, None)
    yield module  # this frame keeps the callback alive


def _start_with_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    jobs.be_thrifty()


@pytest.fixture(scope="session")
def on_four_devices():
    """Calls a function in a process of its own, since JAX fixes its devices when it starts."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _start_with_four_devices) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result(600)
