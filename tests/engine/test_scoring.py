import numpy as np
import pytest
import scipy.special

import jaxllm
from jaxllm.options import Options
from tests.support import outcome, random_tokens


def test_scores_are_the_bits_that_were_generated(llm):
    prompts = [random_tokens(5 + 3 * seed, seed) for seed in range(6)]
    options = {"max_tokens": 30, "temperature": 1.5, "seed": 1, "top_logprobs": 3}
    made = llm.generate(prompts, ignore_eos=True, **options)
    pairs = [(prompt, out.tokens) for prompt, out in zip(prompts, made, strict=True)]
    for out, score in zip(made, llm.score(pairs, top_logprobs=3), strict=True):
        assert (score.logprobs, score.top_logprobs) == (out.logprobs, out.top_logprobs)
        assert score.greedy is False


def test_scores_match_a_plain_log_softmax_up_to_a_full_context(llm):
    tokens = random_tokens(65)
    _, out = jaxllm.prefill(llm.model, llm.model.new_cache(), tokens[:-1], all_logits=True)
    expected = scipy.special.log_softmax(np.float64(out.logits), 1)[np.arange(64), tokens[1:]]
    [score] = llm.score([(tokens[:1], tokens[1:])])
    np.testing.assert_allclose(score.logprobs, expected, atol=1e-5)
    assert score.logprob == pytest.approx(expected.sum(), abs=1e-4)


@pytest.mark.sweep
def test_large_steps_reuse_their_logits_and_score_as_small_ones_do(load):
    pairs = [(random_tokens(20, seed), random_tokens(40, seed + 50)) for seed in range(12)]
    large, places = load(slots=4, cells=256, batch_size=256), []
    for some in pairs[:4], pairs[4:8], pairs[8:]:
        small = load(batch_size=16).score(some)
        assert [x.logprobs for x in large.score(some)] == [x.logprobs for x in small]
        with large.engine.paused() as core:
            places.append(core.runner.cache._large_logits.unsafe_buffer_pointer())
    assert len(set(places)) == 1


def test_only_the_greedy_continuation_is_greedy(llm):
    [out] = llm.generate([[5, 6]], max_tokens=4, temperature=0)
    other = [*out.tokens[:-1], out.tokens[-1] ^ 1]
    assert [x.greedy for x in llm.score([([5, 6], out.tokens), ([5, 6], other)])] == [True, False]


def test_a_shared_prompt_is_evaluated_once_and_chunks_change_nothing(llm, load):
    prompt = random_tokens(30, seed=77)
    pairs = [(prompt, random_tokens(n, seed=n)) for n in (1, 9, 20, 34)]
    scores = llm.score(pairs)
    assert [score.cached_tokens for score in scores[1:]] == [29] * 3
    chunked = load(batch_size=3).score(pairs[::-1])[::-1]
    assert [x.logprobs for x in chunked] == [x.logprobs for x in scores]


def test_a_prompt_is_scored_and_continued_beside_other_requests(llm, alone):
    prompt, settings = random_tokens(20, seed=5), {"seed": 3, "max_tokens": 5, "temperature": 1}
    plain = llm.engine.inputs.request(prompt, Options.parse(settings))
    batch = [plain.scoring(start, prompt[start:]) if start else plain for start in (1, 0, 19, 20)]
    [whole] = llm.score([(prompt[:1], prompt[1:])])
    expected = outcome(alone(prompt, **settings))
    for output, count in zip(llm.engine.run(batch), (19, 0, 1, 0), strict=True):
        assert outcome(output.completion()) == expected
        assert [x.logprob for x in output.scores] == whole.logprobs[19 - count :]


def test_text_is_scored_as_its_tokens(llm):
    head, whole = llm.tokenizer.encode("one two"), llm.tokenizer.encode("one two three")
    by_text, by_ids = llm.score([("one two", " three"), (head, whole[len(head) :])])
    assert (by_text.tokens, by_text.logprobs) == (by_ids.tokens, by_ids.logprobs)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (("a", ""), "the continuation is empty"),
        (("", "a"), "the prompt is empty"),
        (([1], [10**6]), "token id in the continuation"),
        (([1] * 60, [1] * 6), "66 tokens"),
        ({"prompt": "a"}, "a continuation must be"),
        ({"prompt": "a", "ending": "b"}, "unknown field 'ending'"),
        ("ab", "expected a prompt and a continuation"),
    ],
)
def test_a_bad_pair_is_named(llm, pair, message):
    with pytest.raises(jaxllm.InputError, match=f"pair 1: .*{message}"):
        llm.score([("a", "b"), pair])
