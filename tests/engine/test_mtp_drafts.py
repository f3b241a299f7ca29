"""A model's own head drafts what the pure function predicts, and changes no result."""

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.engine.drafts.mtp import MtpDrafter
from jaxllm.kv.append import append
from jaxllm.models import decoder, mtp
from tests.families.test_mtp import add_head
from tests.support import outcome, random_tokens, set_burst

OPTIONS = {"max_tokens": 12, "seed": 1, "ignore_eos": True}


@jax.jit
def predict(model, head, tokens, column, guess):
    """The head's logits at that column, and then after its guess."""

    def listed(owner, run):
        return append(owner.new_cache(), run, 0)[:2]

    (cache, at), (own, own_at) = listed(model, tokens[:-1]), listed(head, tokens[1:])
    hidden = mtp.normed(model, decoder.hidden_states(model, tokens[:-1], at, cache)[0], at.real)
    y, _ = mtp.hidden_states(head, tokens[1:], hidden, own_at, own)
    hidden = hidden.at[column + 1].set(mtp.normed(head, y, at.real)[column])
    z, _ = mtp.hidden_states(head, tokens[1:].at[column + 1].set(guess), hidden, own_at, own)
    return decoder.logits(head, y, at.real)[column], decoder.logits(head, z, at.real)[column + 1]


@pytest.mark.sweep
def test_drafts_follow_the_head_and_change_nothing(tiny, tmp_path, monkeypatch):
    add_head(tiny("qwen3.5"), tmp_path / "model")
    settings = {"context": 64, "snapshot_memory": 0, "batch_size": 16}
    plain = jaxllm.load(tmp_path / "model", **settings)
    llm = jaxllm.load(tmp_path / "model", draft_mtp=True, draft_min=2, draft_max=2, **settings)
    set_burst(plain.engine, 0), set_burst(llm.engine, 0)
    step, seen = MtpDrafter._step, []

    def recording(drafter, spans):
        logits = step(drafter, spans)
        if spans[0].outputs:
            seen.append((drafter._model, spans[0], logits[0]))
        return logits

    prompts = [random_tokens(20), random_tokens(20)[:18], random_tokens(3, seed=1)]
    with monkeypatch.context() as patch:
        patch.setattr(MtpDrafter, "_step", recording)
        [out] = llm.generate(prompts[0], **OPTIONS)
    tokens = np.int32(prompts[0] + out.tokens)
    assert len(seen) >= 6
    for (head, span, first), (_, after, second) in zip(seen[::2], seen[1::2], strict=False):
        expected = predict(llm.model, head, tokens, span.entries[0, -1], after.tokens[0])
        # The engine keeps hidden states in 16 bits.
        np.testing.assert_allclose([first, second], expected, rtol=0, atol=0.02)
        assert first.std() > 0.5

    ours, theirs = (each.generate(prompts, **OPTIONS) for each in (llm, plain))
    assert list(map(outcome, ours)) == list(map(outcome, theirs))


def test_a_model_without_a_head_is_refused(load):
    with pytest.raises(jaxllm.ModelError, match="no multi-token prediction head"):
        load(draft_mtp=True)
    with pytest.raises(jaxllm.InputError, match="choose either"):
        load(draft_mtp=True, draft_ngram=True)
