"""Each family against transformers and llama.cpp, from every format."""

import numpy as np
import pytest

from jaxllm.checkpoints import convert, open_checkpoint
from jaxllm.diagnostics.random_weights import random_checkpoint
from tests.checkpoints.helpers import assert_same_model
from tests.checkpoints.test_families import logits, reference_logits
from tests.families.catalog import names
from tests.support import random_tokens

TOKENS = np.array(random_tokens(200))
in_gguf = pytest.mark.parametrize("name", names(where=lambda tiny: tiny.gguf is not None))


@pytest.mark.parametrize("name", names("reference"))
def test_safetensors_match_transformers(tiny, name):
    expected = reference_logits(tiny(name), TOKENS)
    assert expected.std() > 0.5
    np.testing.assert_allclose(logits(tiny(name), TOKENS), expected, rtol=0, atol=1e-3)


@in_gguf
def test_gguf_matches_safetensors(tiny, as_gguf, name):
    expected = logits(tiny(name), TOKENS)
    np.testing.assert_allclose(logits(as_gguf(name), TOKENS), expected, rtol=0, atol=1e-3)


@in_gguf
def test_gguf_matches_llama_cpp(llama_cpp, as_gguf, name):
    """llama.cpp rounds to 16 bits inside some activations, which may even change an expert."""
    f32 = {"type_k": 0, "type_v": 0, "flash_attn": False}
    peer = llama_cpp.Llama(
        str(as_gguf(name)), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, **f32
    )
    peer.eval(TOKENS.tolist())
    errors = np.abs(logits(as_gguf(name), TOKENS) - peer.scores[: len(TOKENS)]).max(1)
    assert np.quantile(errors, 0.9) < 0.02, errors


@in_gguf
def test_quantized_gguf_stays_close(tiny, as_gguf, name):
    """Rows that were moved wrongly would leave no likeness."""
    path = as_gguf(name, "MOSTLY_Q8_0")
    assert "q8_0" in open_checkpoint(path).kinds.values()
    expected = logits(tiny(name), TOKENS)
    assert np.median(np.abs(logits(path, TOKENS) - expected)) < 0.1 * expected.std()


@pytest.mark.parametrize("name", names())
def test_a_converted_checkpoint_holds_the_same_model(tiny, tmp_path, name):
    convert(original := open_checkpoint(tiny(name)), tmp_path / "orbax", progress=False)
    assert_same_model(open_checkpoint(tmp_path / "orbax"), original)


@pytest.mark.parametrize("name", names())
def test_random_weights_in_its_shape_give_finite_logits(tiny, name):
    values = logits(random_checkpoint(tiny(name), "q8_0"), TOKENS)
    assert np.isfinite(values).all() and values.std() > 0
