"""Qwen 3.5's multi-token prediction head, against transformers' layer joined up in torch."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoints import open_checkpoint
from jaxllm.kv.append import append
from jaxllm.models import decoder, mtp
from scripts.bench import converter
from tests.support import random_tokens

TOKENS = np.int32(random_tokens(41))


def add_head(source, folder):
    """Copies a tiny model, and adds a head under the published names: a model of one layer."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    shutil.copytree(source, folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"mtp_num_hidden_layers": 1}))
    settings |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    body = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**settings)).eval()
    hidden, generator = settings["hidden_size"], torch.Generator().manual_seed(1)
    own = {name: x for name, x in body.state_dict().items() if name != "embed_tokens.weight"}
    own |= {f"pre_fc_norm_{x}.weight": torch.empty(hidden) for x in ("embedding", "hidden")}
    own["fc.weight"] = torch.empty(hidden, 2 * hidden)
    for tensor in own.values():
        tensor.normal_(0, tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0.2, generator=generator)
    weights = load_file(folder / "model.safetensors")
    weights |= {f"mtp.{name}": tensor for name, tensor in own.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return body, own


def reference(source, body, own):
    import torch
    import transformers

    def norm(x, name):
        scaled = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=body.config.rms_norm_eps)
        return scaled * (1 + own[f"pre_fc_norm_{name}.weight"])

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens = torch.tensor(TOKENS[None].tolist())
    with torch.no_grad():
        hidden = model.model(tokens[:, :-1]).last_hidden_state
        embedded = model.model.embed_tokens(tokens[:, 1:])
        joined = torch.cat([norm(embedded, "embedding"), norm(hidden, "hidden")], -1)
        y = body(inputs_embeds=joined @ own["fc.weight"].T, use_cache=False).last_hidden_state
        return model.lm_head(y)[0].numpy()


def predictions(path):
    @jax.jit
    def run(model, head, caches):
        def listed(cache, tokens):
            limits = {"vocab_size": model.config.vocab_size, "positions": model.positions}
            return append(cache, tokens, 0, **limits)[:2]

        (cache, at), (own, own_at) = map(listed, caches, (TOKENS[:-1], TOKENS[1:]))
        x, _ = decoder.hidden_states(model, TOKENS[:-1], at, cache)
        y, _ = mtp.hidden_states(head, TOKENS[1:], mtp.normed(model, x, at.real), own_at, own)
        return decoder.logits(head, y, at.real)

    checkpoint = open_checkpoint(path)
    model, stored = jaxllm.load(checkpoint, context=64, progress=False).model, checkpoint.mtp()
    head = mtp.build(model, stored.config, stored.read)
    assert head.embedding.weight is model.embedding.weight
    return run(model, head, [x.new_cache(cache_type="f32") for x in (model, head)])


@pytest.fixture(
    scope="module", params=["qwen3.5", pytest.param("qwen3.5-moe", marks=pytest.mark.sweep)]
)
def headed(request, tiny, tmp_path_factory):
    source, folder = tiny(request.param), tmp_path_factory.mktemp("mtp") / "model"
    return source, folder, reference(source, *add_head(source, folder))


def test_the_head_matches_torch(headed):
    _, folder, expected = headed
    assert expected.std() > 0.5
    np.testing.assert_allclose(predictions(folder), expected, rtol=0, atol=1e-3)


@pytest.mark.sweep
@pytest.mark.skipif(not converter.source(), reason=converter.MISSING)
def test_the_head_in_a_gguf_file_matches_torch(headed, tmp_path):
    _, folder, expected = headed
    with converter.Converter() as process:
        path = process.convert(folder, tmp_path / "model.gguf")
    np.testing.assert_allclose(predictions(path), expected, rtol=0, atol=1e-3)


def test_a_head_is_no_part_of_its_model(headed):
    plain, with_head = map(open_checkpoint, headed[:2])
    assert (with_head.config, with_head.nbytes) == (plain.config, plain.nbytes)
    with pytest.raises(jaxllm.ModelError, match="has no multi-token prediction head"):
        plain.mtp()


def test_a_broken_head_is_refused_only_when_it_is_asked_for(headed, tmp_path):
    from safetensors.numpy import load_file, save_file

    path = shutil.copytree(headed[1], tmp_path / "model") / "model.safetensors"
    save_file({name: x for name, x in load_file(path).items() if name != "mtp.fc.weight"}, path)
    checkpoint = open_checkpoint(path)
    with pytest.raises(jaxllm.ModelError, match=r"head lacks the tensor fc\.weight"):
        checkpoint.mtp()
