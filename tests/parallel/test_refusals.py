"""What cannot work is refused at once, with the numbers and a way out."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxllm
from jaxllm import cli
from jaxllm.diagnostics.random_weights import random_checkpoint
from jaxllm.engine import capacity
from jaxllm.engine.parallel.devices import arrange

SHAPES = Path(__file__).resolve().parents[2] / "configs" / "models"


def refusal(source, arguments):
    with pytest.raises(jaxllm.InputError) as caught:
        jaxllm.load(source, **arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel": 3}, "3 devices .* 2 KV heads .*--tensor-parallel 2 or 4"),
        ({"tensor_parallel": 4, "data_parallel": 2}, "8 devices, but JAX sees 4.*DEVICES=8"),
        ({"tensor_parallel": 0}, "tensor_parallel"),
        ({"data_parallel": 1.5}, "data_parallel"),
    ],
)
def test_a_mesh_that_does_not_suit(on_four_devices, tiny, arguments, message):
    assert re.search(message, on_four_devices(refusal, tiny(), arguments))


def refusal_of_the_70b_on_devices_of_16_gb():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(capacity, "available_memory", lambda devices: 16 * 10**9)
        patch.setattr(capacity, "jax", SimpleNamespace(default_backend=lambda: "tpu"))
        return refusal(random_checkpoint(SHAPES / "llama-3.1-70b.json"), {"tensor_parallel": 4})


def test_a_model_too_large_for_its_devices(on_four_devices):
    # A quarter each of 70.55e9 weights, and of 8,192 cells of 80 * 2 * 8 * 128, at two bytes.
    assert on_four_devices(refusal_of_the_70b_on_devices_of_16_gb) == (
        "on each of 4 devices, the weights need 35.3 GB and a cache of 8192 cells 0.7 GB, but "
        "16.0 GB are free: quantize it, or spread it over 16 devices (--tensor-parallel 16)"
    )


def test_an_accelerators_pool_takes_its_free_memory_up_to_what_the_rows_can_use():
    small = capacity.Capacity(context=1000, slots=8, cells=1000, batch_size=256)
    logits = 4 * 4 * 256 * 100

    def cells(free):
        return small.filling(free, 100, lambda each: 5000 + 1000 * each.cells).cells

    assert [cells(free) for free in (0, 10**12)] == [1000, 16 * 1000]
    assert cells(10**7) == (9 * 10**6 - logits - 5000) // 1000


def test_replicas_fill_whole_hosts_or_lie_within_one(monkeypatch):
    devices = [SimpleNamespace(id=n, process_index=n % 3) for n in range(12)]
    for name, value in {"devices": devices, "process_count": 3, "local_device_count": 4}.items():
        monkeypatch.setattr(jax, name, lambda value=value: value)
    hosts = [{device.process_index for device in replica} for replica in arrange(2, 6)]
    assert hosts == [{0}, {0}, {1}, {1}, {2}, {2}]
    with pytest.raises(jaxllm.InputError, match="3 hosts must use all their 12"):
        arrange(4, 2)
    with pytest.raises(jaxllm.InputError, match="replicas of 6 devices do not fit hosts of 4"):
        arrange(6, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--hosts 2 generate", "give --coordinator HOST:PORT with"),
        ("--coordinator auto --hosts 2 generate", "or just --coordinator auto"),
        ("--coordinator localhost --hosts 2 --host-index 0 generate", "looks like"),
        ("--coordinator localhost:70000 --hosts 2 --host-index 0 generate", "looks like"),
        ("--coordinator localhost:1 --hosts 2 --host-index 2 generate", "from 0 to 1, not 2"),
        ("--coordinator localhost:1 --hosts 2 --host-index 0 chat", "chat runs on one host"),
        ("chat -m model --data-parallel 2", "chat cannot use it"),
        ("bench --random-weights", "name one shape"),
        ("bench --random-weights nowhere.json", "nowhere.json does not exist"),
    ],
)
def test_command_lines(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("it tried to join"))
    assert cli.run(arguments.split()) != 0
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
