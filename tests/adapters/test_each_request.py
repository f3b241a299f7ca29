"""Several adapters in one engine, of which each request names one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import kernels
from jaxllm.models import adapters
from jaxllm.models.layers.ops import Ops, Weights
from tests.adapters.conftest import save_adapter
from tests.cli.conftest import generate  # noqa: F401
from tests.equality import assert_equal
from tests.inside.test_steering import FIRST, PROMPT, SAMPLED, each_alone
from tests.server.conftest import HELLO, server_thread
from tests.support import outcome, set_burst
from tests.tiers import tiered
from tests.tpu.support import TPU

KINDS = {
    "all": {},
    "alike": {"lora_alpha": 9},
    "wide": {"r": 33, "target_modules": ["v_proj", "embed_tokens"]},
    "dora": {"use_dora": True, "target_modules": ["v_proj", "down_proj", "lm_head"]},
}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    found = {name: tmp_path_factory.mktemp(name) for name in KINDS}
    for name, folder in found.items():
        save_adapter(tiny(), folder, **KINDS[name])
    return found


@pytest.fixture
def load_all(load, folders):
    """Without bursts, which are slow to compile."""

    def new():
        set_burst((llm := load(lora=folders)).engine, 0)
        return llm

    return new


def check_stacks(chosen):
    """Three experts, and tokens with one of four adapters or none, against each adapter alone."""
    random, place = np.random.default_rng(0), (0, "up")

    def floats(*shape):
        return random.normal(size=shape).astype(np.float32)

    ranks = 5, 33, 5, 5
    several = [
        adapters.Adapter({place: adapters.Factors(floats(3, r, 64), floats(3, 96, r))})
        for r in ranks
    ]
    several[2].scales[place] = floats(96)
    x, plain = floats(16, 64), Weights(chosen.pack(floats(3, 96, 64)))
    which, bounds = np.arange(16, dtype=np.int32) * 3 % 5 - 1, jnp.int32([0, 6, 6, 14])
    stacks = plain._replace(stacks=adapters.stacked(chosen, several)[place])
    linear = jax.jit(lambda x, weights: Ops(chosen, 0, bounds, adapters=which).linear(x, weights))
    mixed = linear(x, stacks)
    for number, adapter in enumerate([None, *several], -1):
        own = plain
        if adapter:
            factors = tuple(map(chosen.pack, adapter.factors[place]))
            own = plain._replace(adapter=factors, adapter_scale=adapter.scales.get(place))
        rows = which == number
        assert_equal(np.asarray(mixed)[rows], np.asarray(linear(x, own))[rows])


@pytest.mark.parametrize("backend", tiered(["cpu", "xla", "tpu"], ["cpu"]))
def test_a_stack_gives_each_token_the_bits_of_its_adapter(backend):
    check_stacks(TPU if backend == "tpu" else kernels.choose(backend))


@pytest.mark.sweep
def test_four_adapters_in_one_batch_each_equal_a_model_with_that_one(load, folders):
    llm, names = load(lora=folders), [*KINDS, None]
    requests = [{"prompt": PROMPT, "lora": name} for name in names]
    mixed = llm.generate(requests, **SAMPLED)
    set_burst(llm.engine, 0)
    assert [(x.lora, x.cached_tokens) for x in mixed] == [(name, 0) for name in names]
    assert len({tuple(x.logprobs) for x in mixed}) == 5 and llm.adapters == list(KINDS)
    for name, out in zip(names, mixed, strict=True):
        single = load(lora=folders.get(name))
        scores = jaxllm.logprobs(single.model, [PROMPT + out.tokens])
        assert scores[0, -6:].tolist() == out.logprobs
        assert out.fingerprint == single.fingerprint
    assert [x.cached_tokens for x in llm.generate(requests, **SAMPLED)] == [11] * 5
    assert list(map(outcome, each_alone(llm, requests, **SAMPLED))) == list(map(outcome, mixed))
    pairs = [{"prompt": PROMPT, "continuation": x.tokens, "lora": x.lora} for x in mixed]
    assert [x.logprobs for x in llm.score(pairs)] == [x.logprobs for x in mixed]


def mixed_on(devices, folder, folders):
    llm = jaxllm.load(folder, context=64, progress=False, tensor_parallel=devices, lora=folders)
    requests = [{"prompt": PROMPT, "lora": name} for name in (*folders, None)]
    requests[0]["steer"] = FIRST
    seen = jaxllm.activations(llm.model.with_edits({"*.ffn": lambda x: x * x.max()}), [PROMPT], "*")
    embeddings = llm.embed(requests)
    assert len(np.unique(embeddings, axis=0)) == len(requests)
    return [np.asarray(x).tobytes() for x in (embeddings, *seen.values())]


@pytest.mark.sweep
def test_several_devices_give_the_bits_of_one(on_four_devices, tiny, tmp_path):
    base, folders = tiny("mixtral", layers=1), {x: tmp_path / x for x in ("all", "alike")}
    for name, folder in folders.items():
        save_adapter(base, folder, **KINDS[name])
    assert on_four_devices(mixed_on, 1, base, folders) == on_four_devices(
        mixed_on, 4, base, folders
    )


@pytest.mark.sweep
def test_a_prompt_cache_belongs_to_one_adapter_under_any_name(load, folders, tmp_path):
    llm, path = load(lora=folders), tmp_path / "cache"
    [first] = llm.generate(PROMPT, lora="all", prompt_cache=path, max_tokens=1, seed=1)
    with pytest.raises(jaxllm.CacheFileError, match="another model"):
        llm.generate(PROMPT, lora="alike", prompt_cache=path)
    renamed = load(lora={name.upper(): folder for name, folder in folders.items()})
    [again] = renamed.generate(PROMPT, lora="ALL", prompt_cache=path, max_tokens=1, seed=1)
    assert outcome(again) == outcome(first) and again.cached_tokens == 11


@pytest.mark.sweep
def test_clients_choose_as_they_do_with_vllm_and_llama_cpp(load_all, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.server.running.warm_up", lambda *_, **__: None)
    llm, fields = load_all(), {"max_tokens": 3, "temperature": 0, "logprobs": 0}
    [expected] = llm.generate(PROMPT, lora="wide", max_tokens=3, temperature=0)
    with server_thread(load_all, alias="tiny", slot_folder=tmp_path) as server:
        listed = server.get("/v1/models").json()["data"]
        assert [(x["id"], x.get("parent")) for x in listed] == [("tiny", None)] + [
            (name, "tiny") for name in KINDS
        ]
        assert server.get("/v1/models/wide").json() == listed[3]
        assert server.get("/lora-adapters").json()[2] == {"id": 2, "path": "wide", "scale": 0.0}
        by_id = [{"id": 0, "scale": 0}, {"id": 2, "scale": 1.0}]
        for choice in {"model": "wide"}, {"lora": "wide"}, {"model": "tiny", "lora": by_id}:
            reply = server.ask("/v1/completions", prompt=PROMPT, **fields, **choice)
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == expected.logprobs
            assert reply["model"] == "wide"
            assert reply["system_fingerprint"].startswith(expected.fingerprint)
        server.ask("/completion", prompt=PROMPT, n_predict=1, id_slot=0, lora="wide")
        for action in "save", "erase", "restore":
            server.ask(f"/slots/0?action={action}", filename="saved")
        assert (
            jaxllm.PromptCache(tmp_path / "saved").describe()["fingerprint"] == expected.fingerprint
        )
        again = server.ask("/completion", prompt=PROMPT, n_predict=1, lora="wide")
        assert again["timings"]["cache_n"] == 11
        chat = server.ask("/v1/chat/completions", messages=HELLO, model="dora", max_tokens=1)
        assert chat["model"] == "dora"
        assert "wide" in server.refusal("/v1/completions", 404, prompt="a", model="w")["message"]
        both = [{"id": 0, "scale": 1}, {"id": 1, "scale": 1}]
        for lora in "w", both, [{"id": 0, "scale": 0.5}], [{"id": 4}], [{}], 3:
            assert server.refusal("/completion", prompt="a", lora=lora)["param"].startswith("lora")
        assert server.refusal("/v1/completions", prompt="a", model="all", lora="wide")


@pytest.mark.sweep
def test_a_command_takes_several_and_each_line_names_one(generate, lines, load, folders):  # noqa: F811
    prompts = [{"prompt": PROMPT, "lora": name} for name in ("wide", "dora")]
    flags = [x for pair in folders.items() for x in ("--lora-modules", "{}={}".format(*pair))]
    result = generate("--prompts", lines(*prompts), *flags, "-n", 1, "--temp", 0, "--json")
    expected = load(lora=folders).generate(prompts, max_tokens=1, temperature=0, ignore_eos=True)
    printed = [(x["lora"], x["logprobs"]) for x in result.records]
    assert printed == [(x.lora, x.logprobs) for x in expected]
    assert "NAME=PATH" in generate("-p", "a", "--lora-modules", "folder").error
    assert "either --lora" in generate("-p", "a", *flags, "--lora", "folder").error


@pytest.mark.sweep
def test_what_cannot_be_shared_or_found_is_refused(tiny, load, folders, tmp_path):
    save_adapter(tiny(), tmp_path, modules_to_save=["norm"])
    with pytest.raises(jaxllm.ModelError, match=r"adapter 'own' changes final_norm.weight"):
        load(lora={"own": tmp_path})
    with pytest.raises(jaxllm.InputError, match="a path for each name"):
        load(lora={"own": 3})
    with pytest.raises(jaxllm.InputError, match="no adapter 'w'; there are all, alike, wide, dora"):
        load(lora=folders).generate(PROMPT, lora="w")
    with pytest.raises(jaxllm.InputError, match=r"no adapter 'w'; load .*lora="):
        load().generate(PROMPT, lora="w")
