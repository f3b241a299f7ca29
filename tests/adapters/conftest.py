import functools
import warnings

import pytest

from tests.cli.conftest import cli, lines  # noqa: F401


def reference_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def reference_logits(model, tokens):
    import torch

    with torch.inference_mode():
        return model.eval()(torch.tensor([tokens])).logits[0].numpy()


@pytest.fixture(scope="session")
def adapted(tiny, tmp_path_factory):
    """adapted(name) is PEFT's model with a random adapter, and the folder it saved that in."""
    patterns = {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 33, "^model.layers.1.mlp.up_proj": 1},
        "alpha_pattern": {r"0\.self_attn\.(q|k)_proj": 1.5, "proj": 100},
    }

    @functools.cache
    def make(name="llama"):
        import peft
        import torch

        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=5,
            lora_alpha=3,
            target_modules="all-linear",
            init_lora_weights=False,
            fan_in_fan_out=name == "gpt2",
            **(patterns if name == "llama" else {}),
        )
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(reference_model(tiny(name)), config)
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        return model, folder

    return make
