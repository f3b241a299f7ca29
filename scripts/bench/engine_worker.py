"""OpenVINO GenAI and ONNX Runtime GenAI: converts a model for one, or runs it and reports times.

other_engines.py starts this in a process of its own, with telemetry off. It imports nothing of
jaxllm, so that it can run in another environment. All decode greedily, which favours them.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# (prompt, sequences, steps) -> the seconds to the first token, the seconds of that many more steps,
# and the tokens of one sequence.
Generate = Callable[[list[int], int, int], tuple[float, float, list[int]]]


def convert_openvino(source: str, target: str, bits: str) -> None:
    """16 bits come from a Hugging Face folder, and fewer from the 16-bit export."""
    if bits == "16":
        task = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        _run("optimum.commands.optimum_cli", "export", "openvino", "-m", source, *task, target)
        return
    import nncf
    import openvino

    mode = nncf.CompressWeightsMode
    settings = {"8": {"mode": mode.INT8_ASYM}, "4": {"mode": mode.INT4_SYM, "group_size": 32}}
    model = openvino.Core().read_model(f"{source}/openvino_model.xml")
    openvino.save_model(
        nncf.compress_weights(model, **settings[bits]), f"{target}/openvino_model.xml"
    )
    for file in Path(source).iterdir():
        if file.stem != "openvino_model":
            Path(target, file.name).hardlink_to(file)


def convert_onnx(source: str, target: str, bits: str) -> None:
    """Its defaults for a CPU are blocks of 32 and int8 activations, as in Q8_0 and Q4_0."""
    options = ["prune_lm_head=true", "fuse_mlp_gate_up=true", "hf_token=false"]
    tied = json.loads(Path(source, "config.json").read_text()).get("tie_word_embeddings")
    if tied and bits == "4":  # it cannot look tokens up in an 8-bit table
        options += ["shared_embeddings=true", "op_types_to_quantize=MatMul/Gather"]
    paths = ["-i", source, "-o", target, "-c", f"{target}/scratch"]
    precision = ["-p", f"int{bits}", "-e", "cpu"]
    _run("onnxruntime_genai.models.builder", *paths, *precision, "--extra_options", *options)


def _run(module: str, *arguments: str) -> None:
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


def load_openvino(folder: str, threads: int) -> Generate:
    """Continuous batching over paged attention, which is its default on a CPU."""
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = True, 512
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings["KV_CACHE_PRECISION"] = "f16"  # as in jaxllm and llama.cpp
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)

    def generate(prompt: list[int], sequences: int, steps: int) -> tuple[float, float, list[int]]:
        config = genai.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        ids, started = openvino.Tensor(np.array([prompt])), time.perf_counter()
        handles = [pipeline.add_request(number, ids, config) for number in range(sequences)]
        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        first = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        rest = time.perf_counter() - first
        return first - started, rest, handles[0].read_all()[0].generated_ids

    return generate


def load_onnx(folder: str, threads: int) -> Generate:
    import onnxruntime_genai as genai

    config, session = genai.Config(folder), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    model, generator, held = genai.Model(config), None, None

    def generate(prompt: list[int], sequences: int, steps: int) -> tuple[float, float, list[int]]:
        nonlocal generator, held
        cached = len(prompt) - 1 if held == (prompt, sequences) and sequences == 1 else 0
        if cached:
            generator.rewind_to(cached)
        else:
            settings, room = genai.GeneratorParams(model), len(prompt) + steps + 128
            lengths = {"min_length": room, "max_length": room}  # so it never ends early
            settings.set_search_options(batch_size=sequences, do_sample=False, **lengths)
            generator, held = genai.Generator(model, settings), (prompt, sequences)
        started = time.perf_counter()
        generator.append_tokens(np.array([prompt[cached:]] * sequences, np.int32))
        generator.generate_next_token()
        first = time.perf_counter()
        for _ in range(steps):
            generator.generate_next_token()
        rest = time.perf_counter() - first
        return first - started, rest, generator.get_sequence(0)[len(prompt) :].tolist()

    return generate


def serve(form: str, folder: str, threads: str) -> None:
    """Answers each line of stdin, which has the arguments of a `Generate`, with a line."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print too
    generate = globals()[f"load_{form}"](folder, int(threads))
    for line in sys.stdin:
        print(json.dumps(generate(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
