import pytest
from jax import lax

from jaxllm.kernels.gpu import attention, linear
from jaxllm.kernels.matrix import product


def tensor_core_product(a, b):
    return lax.map(lambda rows: product(rows, b), a.reshape(-1, 16, a.shape[1])).reshape(len(a), -1)


@pytest.fixture
def kernels(request, monkeypatch):
    """A tensor core takes 16 rows at a time, in a tile of any height, and so must its stand-in.

    The interpreter would hand the whole tile to XLA, whose order of summation follows the shape.
    """
    if request.param.name == "gpu" and request.param.interpret:
        for module in attention, linear:
            monkeypatch.setattr(module, "product", tensor_core_product)
    return request.param
