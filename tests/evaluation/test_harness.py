"""The back end for lm-evaluation-harness, against the harness's own."""

import functools
import json
from unittest import mock

import pytest

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from jaxllm import InputError
from jaxllm.evaluation.harness import JaxllmLM
from tests.adapters.conftest import save_adapter
from tests.evaluation.conftest import WORDS, cli, write
from tests.scripted import THINKING, scripted

LONG = "The user and the assistant talked of 1, 2 or 3 things. " * 3


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def ours(llm):
    return JaxllmLM(llm, batch_size=1, device="cuda:0")


@pytest.fixture(scope="module")
def theirs(tiny):
    return get_model("hf")(pretrained=str(tiny()), device="cpu", dtype="float32", max_length=64)


def test_likelihoods_are_those_of_the_hf_back_end(ours, theirs, llm):
    likeliest = llm.generate("Once", max_tokens=1, temperature=0, regex="[a-z ]+")[0].text
    pairs = requests(
        ("Once upon", " a time"),
        ("Once upon ", "a time"),
        ("", "Once"),
        ("<s>It is", " what"),
        ("th", "e weather"),
        (LONG, " more"),
        ("Once", likeliest),
    )
    for (a, greedy), b in zip(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), strict=True):
        assert (a, greedy) == (pytest.approx(b[0], abs=1e-2), b[1])  # a 16-bit cache
    texts = requests((LONG,), ("a",))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(
        theirs.loglikelihood_rolling(texts), rel=1e-4
    )


def test_greedy_text_is_that_of_the_hf_back_end(ours, theirs):
    settings = {"until": ["e"], "max_gen_toks": 8, "do_sample": False}
    asked = requests(("Once upon", settings), (LONG, settings))
    texts = ours.generate_until(asked)
    assert all(texts)
    assert texts == theirs.generate_until(asked)


@pytest.mark.parametrize("opened", [True, False])
def test_chats_are_those_of_the_hf_back_end(ours, theirs, opened):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi, I"}]
    assert ours.apply_chat_template(chat, opened) == theirs.apply_chat_template(chat, opened)


def test_repeats_differ_and_the_run_repeats(ours, llm):
    a, b = requests(*((text, {"do_sample": True, "max_new_tokens": 8}) for text in "ab"))
    texts = ours.generate_until([a, a, a, b])
    assert len(set(texts)) == 4
    assert ours.generate_until([b, a, a]) == [texts[3], *texts[:2]]
    assert JaxllmLM(llm, seed=1).generate_until([a]) != texts[:1]


def test_what_it_cannot_do_is_refused(ours, llm):
    with pytest.raises(InputError, match="no argument 'delta'"):
        JaxllmLM(llm, delta="other")
    with pytest.raises(InputError, match="the model is loaded, so cache_type"):
        JaxllmLM(llm, dtype="float32")
    with pytest.raises(InputError, match="is empty"):
        ours.loglikelihood(requests(("a", "")))
    with pytest.raises(InputError, match="beam search"):
        ours.generate_until(requests(("a", {"num_beams": 2, "max_gen_toks": 8})))
    with pytest.raises(InputError, match="more than the context"):
        ours.loglikelihood(requests(("a", LONG)))


def test_a_continuation_that_merges_into_its_context_is_still_scored(ours, llm):
    pair = "It is th", "e"
    assert len(llm.tokenizer.encode("".join(pair))) <= len(llm.tokenizer.encode(pair[0]))
    [score] = llm.score([pair])
    assert ours.loglikelihood(requests(pair)) == [(score.logprob, score.greedy)]
    assert score.logprob < 0


def test_only_a_cut_prompt_gets_a_warning(ours, caplog):
    ours.loglikelihood(requests(("a", " b")))
    ours.loglikelihood_rolling(requests((LONG,)))
    assert not caplog.text
    ours.loglikelihood(requests(("a", " b"), (LONG, " more")))
    assert "1 of 2 prompts do not fit in 64 tokens" in caplog.text
    ours.generate_until(requests((LONG, {"max_gen_toks": 1})))
    assert "1 of 1 prompts" in caplog.text


def test_the_hf_back_end_s_arguments_reach_load(llm, tiny):
    with mock.patch("jaxllm.loading.load", return_value=llm) as load:
        JaxllmLM("org/name", dtype="bfloat16", revision="step10", peft="org/adapter")
        mapped = {"cache_type": "bf16", "lora": "org/adapter"}
        load.assert_called_with("org/name@step10", context=0, slots=16, **mapped)
        JaxllmLM(tiny(), dtype="auto", revision="main", max_length=32)
        load.assert_called_with(tiny(), context=32, slots=16)
        with pytest.raises(InputError, match="revision is for a hub name"):
            JaxllmLM(tiny(), revision="step10")


@pytest.mark.sweep
def test_peft_and_dtype_give_the_hf_back_end_s_scores(tiny, theirs, tmp_path):
    save_adapter(tiny(), tmp_path)
    given = {"pretrained": str(tiny()), "peft": str(tmp_path), "dtype": "float32", "max_length": 64}
    pair = requests(("Once upon", " a time"))
    models = JaxllmLM(**given), get_model("hf")(device="cpu", **given), theirs
    found, adapted, plain = (model.loglikelihood(pair)[0][0] for model in models)
    assert abs(found - adapted) < 1e-3 < abs(found - plain)


def test_a_context_that_does_not_fit_in_memory_gives_way_to_the_usual_one(tiny, caplog):
    model = tiny(max_position_embeddings=1 << 22)
    with mock.patch("jaxllm.engine.capacity.available_memory", return_value=1 << 27):
        assert JaxllmLM(model).max_length == 8192
    assert "so requests have 8192 tokens at most" in caplog.text


def test_thinking_reaches_the_template_and_stays_out_of_the_answer(load):
    llm, chat = load(chat_template=THINKING), [{"role": "user", "content": "Hi"}]
    assert JaxllmLM(llm, enable_thinking=False).apply_chat_template(chat).endswith("</think>\n\n")
    asked = requests(("a", {"until": ["."], "max_gen_toks": 40}))
    for end, arguments in ("</think>", {}), ("<s>", {"think_end_token": 0}):
        with scripted(llm, f"No. Or?{end}\nYes. So"):
            assert JaxllmLM(llm, enable_thinking=True, **arguments).generate_until(asked) == ["Yes"]


def test_the_launcher_runs_a_local_task(tiny, tmp_path, llm, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    # Listing the harness's own thousands of tasks would take most of this test's time.
    alone = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", alone)
    task = {
        "task": "words",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(write(tmp_path / "words.jsonl", WORDS))},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    path = write(tmp_path / "words.yaml", json.dumps(task))
    model = "--model", "jaxllm", "--model_args", f"pretrained={tiny()},context=64"
    result = cli("eval", "harness", *model, "--tasks", path, "--output_path", tmp_path / "out")
    assert result.status == 0, result.err
    [saved] = (json.loads(x.read_text()) for x in tmp_path.glob("out/*/results*.json"))
    right = 0
    for row in WORDS:
        sums = [x.logprob for x in llm.score((row["context"], f" {y}") for y in row["endings"])]
        right += sums.index(max(sums)) == row["label"]
    assert saved["results"]["words"]["acc,none"] == right / len(WORDS)
    assert saved["config"]["fingerprint"] == llm.fingerprint
