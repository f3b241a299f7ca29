"""The public templates and vocabularies that come with llama.cpp's source."""

import os
import re
from pathlib import Path

import pytest

from jaxllm.checkpoints import open_tokenizer
from jaxllm.text import markup
from tests.checkpoints.test_vocabularies import vocabulary
from tests.text.replies import (
    ARGUMENTS,
    CONTROLS,
    ENDS,
    TOOLS,
    USER,
    Model,
    byte_tokenizer,
    calls_of,
    check_round_trip,
    check_turn,
)

pytestmark = pytest.mark.sweep

FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models", "templates")
# Those of the supported families, and whether they keep a turn with calls as it was generated.
SUPPORTED = {
    **dict.fromkeys(["GLM-4.7-Flash", "LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct"], True),
    **dict.fromkeys(["Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"], True),
    **dict.fromkeys(["Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"], True),
    **dict.fromkeys(["google-gemma-4-31B-it", "openai-gpt-oss-120b"], True),
    **dict.fromkeys(["ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0"], True),
    **dict.fromkeys(["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"], True),
    **dict.fromkeys(["Mistral-Small-3.2-24B-Instruct-2506", "HuggingFaceTB-SmolLM3-3B"], True),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": True,
    "mistralai-Ministral-3-14B-Reasoning-2512": True,
    "mistralai-Mistral-Nemo-Instruct-2407": True,
    **dict.fromkeys(
        ["NVIDIA-Nemotron-Nano-v2", "deepseek-ai-DeepSeek-V3.1", "Qwen-QwQ-32B"], False
    ),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": False,
}
# These render no call that the reader could follow, or do not render at all. They get our prompt.
GENERIC = {
    *("CohereForAI-c4ai-command-r-plus-tool_use", "HuggingFaceTB-SmolLM3-3B", "IFM-K2-Horizon"),
    *("Kimi-K2-Instruct", "Kimi-K2-Thinking", "MiniMax-M3", "muse-glimmer", "muse-spark"),
    *("fireworks-ai-llama-3-firefunction-v2", "llama-cpp-deepseek-r1"),
    *("meetkai-functionary-medium-v3.2", "thinkingmachines-Inkling"),
    "thinkingmachines-Inkling-2-Small",
}
MORE_ENDS = (
    *("<|end_of_text|>", "<|eom_id|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<seed:eos>"),
    *("<|END_OF_TURN_TOKEN|>", "<|observation|>", "<|role_end|>", "<|end_of_msg|>", "<|calls|>"),
    *("<SPECIAL_12>", "<end_of_sentence>", "[e~[", "<sep>", "</assistant>"),
)
# What follows the calls, where that is no end token, or one that is also part of a call.
UNENDED = {
    "Apertus-8B-Instruct": "[9]",
    "Kimi-K3": f"{markup.control('<|sep|>')}{markup.control('<|close|>')}message",
    "tencent-Hy3": "<\uff5chy_eos",
    **dict.fromkeys(
        ["Apriel-1.6-15b-Thinker-fixed", "unsloth-Apriel-1.5"], markup.control("<|end|>")
    ),
    **dict.fromkeys(
        ["GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"],
        markup.control("<|message_sep|>") + "\n\nfunction result",
    ),
}
RESULT = {"role": "tool", "content": "9", "tool_call_id": "call00000"}
WITH_TOOLS = sorted(x.stem for x in FOLDER.glob("*.jinja") if "tool" in x.read_text("utf-8"))
ARGUMENTS = ARGUMENTS | {"city": "12 b{Tromsø}, 🚲"}  # One template would wrap "<" in CDATA.


def source_of(name):
    if not (FOLDER / f"{name}.jinja").exists():
        pytest.skip(f"LLAMA_CPP_SOURCE names no folder with models/templates/{name}.jinja")
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def model_for(name):
    source = source_of(name)
    ends = [end for end in (*ENDS, *MORE_ENDS) if end in source]
    python = ["<|tool_call_start|>", "<|tool_call_end|>"] * ("LFM2" in name)  # in their vocabulary
    controls = [*re.findall(CONTROLS, source), *ends, *python]
    return Model(source, byte_tokenizer(controls, ["</s>", *ends]))


def calling(model):
    calls = calls_of(("weather", ARGUMENTS), ("weather_now", {}))
    several = model.chat.tools.syntax.between is not None
    return {"role": "assistant", "content": "", "tool_calls": calls[: 1 + several]}


def check_thought_and_calls(model):
    thought = {"reasoning_content": "Hm."} if model.chat.thought else {}
    options = {"tools": TOOLS, "enable_thinking": True, "parallel_tool_calls": True}
    check_round_trip(model, calling(model) | thought, RESULT, **options)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_calls_that_a_template_renders_are_allowed_and_read(name):
    if name in GENERIC:
        assert not Model(source_of(name)).chat.tools.is_native
        return
    model = model_for(name)
    assert model.chat.tools.is_native
    turn, syntax = calling(model), model.chat.tools.syntax
    whole, _ = model.prompt([USER, turn, RESULT], tools=TOOLS)
    text = model.before_end(whole[whole.index(syntax.start[:30], whole.index(USER["content"])) :])
    if name in UNENDED:
        text = text.partition(UNENDED[name])[0]
    check_turn(model, text, turn, tools=TOOLS, enable_thinking=False)


@pytest.mark.parametrize("name", [name for name, keeps in SUPPORTED.items() if keeps])
def test_a_reply_that_is_sent_back_renders_as_it_was_generated(name):
    check_thought_and_calls(model_for(name))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("google-gemma-4-31B-it", "gemma-4"),
        ("Qwen3.5-4B", "qwen35"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama-bpe"),
    ],
)
def test_with_the_familys_own_vocabulary(name, words):
    check_thought_and_calls(Model(source_of(name), open_tokenizer(vocabulary(words))))


@pytest.mark.parametrize("name", SUPPORTED)
def test_no_part_of_a_coding_agents_history_is_refused_or_lost(name):
    calls = calls_of(("weather", {"city": "said0"}), ("weather", {"city": "said1"}))
    roles = "system", "developer", "user", "user", "assistant", "tool", "tool", "developer", "user"
    history = [{"role": x, "content": f"text{index}"} for index, x in enumerate(roles)]
    history[4] |= {"content": "", "tool_calls": calls}
    for turn, call in zip(history[5:], calls, strict=False):
        turn["tool_call_id"] = call["id"]
    prompt, _ = model_for(name).prompt(history, tools=TOOLS)
    assert [x for x in re.findall(r"(?:text|said)\d", str(history)) if x not in prompt] == []


def test_gemma_goes_on_after_a_result_although_it_spoke_before_its_call():
    model = model_for("google-gemma-4-31B-it")
    prompt, _ = model.prompt([USER, calling(model) | {"content": "Wait."}, RESULT], tools=TOOLS)
    assert "Wait." in prompt and markup.plain(prompt).endswith("<tool_response|>")
