import os

import pytest
import torch

from jaxllm.checkpoints import meta, open_checkpoint
from jaxllm.checkpoints.checkpoint import Inventory
from jaxllm.checkpoints.torch_file import list_tensors
from jaxllm.checkpoints.weights import LazyTensor
from jaxllm.models.families import model_config
from jaxllm.models.families.settings import Settings
from tests.checkpoints.helpers import LFS_POINTER, assert_same_model, edit_json, refused
from tests.checkpoints.meta_writer import write_meta
from tests.equality import assert_equal

LLAMA3 = {"n_kv_heads": 8, "norm_eps": 1e-5, "rope_theta": 5e5, "use_scaled_rope": True}
PUBLISHED = {
    "3.2-1B": ({"dim": 2048, "n_layers": 16, "n_heads": 32}, 1.5, 256, 8192, 32.0),
    "3.2-3B": ({"dim": 3072, "n_layers": 28, "n_heads": 24}, 1.0, 256, 8192, 32.0),
    "3.1-8B": ({"dim": 4096, "n_layers": 32, "n_heads": 32}, 1.3, 1024, 14336, 8.0),
    "3.1-70B": ({"dim": 8192, "n_layers": 80, "n_heads": 64}, 1.3, 4096, 28672, 8.0),
}


@pytest.fixture
def shards(saved, tmp_path):
    return write_meta(saved("llama"), tmp_path / "meta")


def config_from(params):
    dim = params["dim"]
    shapes = {"tok_embeddings.weight": (128256, dim), "layers.0.attention.wq.weight": (dim, dim)}
    shard = Inventory({name: LazyTensor("bfloat16", s, None) for name, s in shapes.items()}, None)
    return model_config(meta.translate(Settings(params), [shard]))


@pytest.mark.parametrize(("count", "axis"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_shards_equal_the_safetensors(saved, tmp_path, count, axis, dtype):
    source = saved("llama", dtype=dtype)
    folder = write_meta(source, tmp_path / "meta", shards=count, embedding_axis=axis)
    for path in (folder, folder / "consolidated.00.pth"):
        assert_same_model(open_checkpoint(path), open_checkpoint(source))


@pytest.mark.parametrize("size", PUBLISHED)
def test_published_params_give_the_hugging_face_config(size):
    shape, multiplier, multiple, ffn_size, factor = PUBLISHED[size]
    params = LLAMA3 | shape | {"ffn_dim_multiplier": multiplier, "multiple_of": multiple}
    rope = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, "factor": factor}
    settings = {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": shape["dim"],
        "intermediate_size": ffn_size,
        "num_hidden_layers": shape["n_layers"],
        "num_attention_heads": shape["n_heads"],
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "rope_scaling": rope | {"original_max_position_embeddings": 8192},
        "tie_word_embeddings": True,
    }
    assert config_from(params) == model_config(settings)


def test_params_and_tokenizer_may_be_kept_elsewhere(shards, tmp_path):
    params = (shards / "params.json").rename(tmp_path / "mine.json")
    (shards / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    with refused("--params"):
        open_checkpoint(shards)
    edit_json(params, use_scaled_rope=True, rope_scaling_factor=16, rope_theta=5e5)
    assert open_checkpoint(shards, params=params).config.layers[0].mixer.rope.divisors[-1] == 16


def test_an_unknown_param_is_refused(shards):
    edit_json(shards / "params.json", moe_args={"num_experts": 16})
    with refused("'moe_args' in params.json"):
        open_checkpoint(shards)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_shard_is_noticed(shards, rank):
    (shards / f"consolidated.{rank:02}.pth").unlink()
    with refused("shard .*is missing"):
        open_checkpoint(shards)


def test_damaged_shards_are_refused(shards):
    path = shards / "consolidated.01.pth"
    path.write_bytes(path.read_bytes()[:-1000])
    with refused("truncated"):
        open_checkpoint(shards)
    path.write_text(LFS_POINTER)
    with refused("Git LFS pointer"):
        open_checkpoint(shards)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_state_dicts_parameters_and_views_are_read(tmp_path, protocol, zipped):
    state = torch.nn.Linear(3, 5).half().state_dict(keep_vars=True)
    state["view"] = torch.arange(24.0).reshape(4, 6)[1:, 2:].T
    state["alias"] = state["weight"].detach()
    state["mask"], state["positions"] = torch.eye(3).bool(), torch.arange(4)
    how = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(state, tmp_path / "state.pth", **how)
    tensors = list_tensors(tmp_path / "state.pth")
    assert tensors["alias"] is tensors["weight"]
    for name, expected in state.items():
        assert_equal(tensors[name].read(), expected.detach().numpy(), strict=True)


def test_a_pickle_cannot_run_code(shards, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"norm.weight": MakesFolder()}, shards / "consolidated.00.pth")
    with refused("mkdir', but may hold only tensors"):
        open_checkpoint(shards)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"step": 3}, "other than tensors"),
        ([torch.ones(1)], "other than tensors"),
        ({"rate": 0.5}, "only tensors"),
        ({"huge": torch.ones(1).expand(2**20, 2**20)}, "does not fit in its storage"),
    ],
)
def test_anything_but_plain_tensors_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "odd.pth")
    with refused(message):
        list_tensors(tmp_path / "odd.pth")
