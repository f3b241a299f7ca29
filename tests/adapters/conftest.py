import functools
import re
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


def save_adapter(base, folder, vocab_size=None, **settings):
    """PEFT's model with a random adapter, which it has saved in the folder."""
    import peft
    import torch

    torch.manual_seed(0)
    usual = {"r": 5, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    with warnings.catch_warnings(action="ignore"):
        model = reference_model(base)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not re.search(r"lora_[AB]", name):
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model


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
        settings = {"llama": patterns, "gpt2": {"fan_in_fan_out": True}}.get(name, {})
        folder = tmp_path_factory.mktemp("adapter")
        return save_adapter(tiny(name), folder, **settings), folder

    return make
