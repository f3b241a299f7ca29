"""Times llama.cpp or transformers once, and prints JSON like `jaxllm bench --json`.

Neither samples, which favours them: jaxllm's figures include its sampler.
"""

import json
import time
from collections.abc import Callable

import click
import numpy as np

# (tokens, start, copies): evaluates them in that many sequences. A start of 0 begins afresh.
Evaluate = Callable[[list[int], int, int], None]


def llama_cpp(path: str, threads: int, flash: bool, cells: int, sequences: int) -> Evaluate:
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    api.llama_backend_init()
    model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.n_batch, settings.n_seq_max = cells * sequences, cells, sequences
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash)
    context = api.llama_init_from_model(model, settings)
    batch = api.llama_batch_init(cells * sequences, 0, 1)

    def evaluate(tokens: list[int], start: int, copies: int) -> None:
        if not start:
            api.llama_memory_clear(api.llama_get_memory(context), False)
        batch.n_tokens = len(tokens) * copies
        for index in range(batch.n_tokens):
            seq, offset = divmod(index, len(tokens))
            batch.token[index], batch.pos[index] = tokens[offset], start + offset
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, seq
            batch.logits[index] = offset == len(tokens) - 1
        if api.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        api.llama_synchronize(context)

    return evaluate


def transformers(path: str, threads: int) -> Evaluate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model, past = AutoModelForCausalLM.from_pretrained(path, dtype="auto"), None

    @torch.inference_mode()
    def evaluate(tokens: list[int], start: int, copies: int) -> None:
        nonlocal past
        ids = torch.tensor([tokens] * copies)
        past = model(ids, past_key_values=past if start else None, logits_to_keep=1).past_key_values

    return evaluate


@click.command()
@click.argument("peer", type=click.Choice(["llama.cpp", "llama.cpp-flash", "transformers"]))
@click.option("-m", "path", required=True)
@click.option("-t", "threads", type=int, required=True)
@click.option("-p", "prompt", type=int, required=True)
@click.option("-n", "new", type=int, required=True)
@click.option("-d", "depth", type=int, required=True)
@click.option("-np", "sequences", type=int, required=True)
def main(
    peer: str, path: str, threads: int, prompt: int, new: int, depth: int, sequences: int
) -> None:
    if peer == "transformers":
        evaluate = transformers(path, threads)
    else:
        cells = max(prompt, (depth + new) * sequences if depth == 1 else depth + new)
        evaluate = llama_cpp(path, threads, peer.endswith("flash"), cells, sequences)
    tokens = np.random.default_rng(0).integers(1000, 20000, max(prompt, depth + new)).tolist()
    evaluate(tokens[: min(prompt, 32)], 0, 1)  # brings the weights in

    started = time.perf_counter()
    evaluate(tokens[:prompt], 0, 1)
    prefill = prompt / (time.perf_counter() - started)

    evaluate(tokens[:depth], 0, sequences)
    started = time.perf_counter()
    for position in range(depth, depth + new):
        evaluate([tokens[position]], position, sequences)
    decode = new * sequences / (time.perf_counter() - started)
    print(json.dumps({"prefill_per_second": prefill, "decode_per_second": decode}))


if __name__ == "__main__":
    main()
