"""What context shift, number formats and arithmetic do to perplexity, on a text that you name.

python -m scripts.bench.perplexity rolling wikitext-2-test.txt
"""

from collections.abc import Iterator

import click
import numpy as np
import psutil
from scipy.special import logsumexp

import jaxllm
from jaxllm import kv
from jaxllm.files.disk import read_text
from jaxllm.kernels import ARITHMETICS
from jaxllm.models.model import Model
from scripts.bench.model_files import FILE_TYPES, gguf_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL = "q8_0", "q4_0", "q4_k_m"
CONTEXT = 512
HALF = CONTEXT // 2

main = click.Group(help=__doc__)


def surprise(logits: np.ndarray, targets: list[int]) -> float:
    return float(np.mean(logsumexp(logits, axis=1) - logits[np.arange(len(targets)), targets]))


def perplexity(llm: jaxllm.LLM, path: str, count: int, length: int) -> float:
    """Over the first `count` windows of a text file, each of `length` predictions."""
    needed = count * (length + 1)
    rows = np.reshape(llm.tokenizer.encode(read_text(path)[: 8 * needed])[:needed], (count, -1))
    total = sum(score.logprob for score in llm.score([(x[:1], x[1:]) for x in rows]))
    return float(np.exp(-total / (count * length)))


def windows(model: Model, tokens: list[int], keep: int, shift: bool) -> Iterator[float]:
    """The mean surprise of each new half context, after the first `keep` tokens and the latest."""
    cache, _ = jaxllm.prefill(model, model.new_cache(), tokens[:HALF])
    for start in range(HALF, len(tokens) - HALF, HALF):
        cache, out = jaxllm.prefill(model, cache, tokens[start : start + HALF], all_logits=True)
        yield surprise(np.asarray(out.check().logits), tokens[start + 1 : start + HALF + 1])
        cache = kv.shift(kv.remove(cache, 0, keep, keep + HALF), 0, keep + HALF, None, -HALF)
        if not shift:
            cache, _ = jaxllm.prefill(model, model.new_cache(), np.asarray(cache.tokens)[0, :HALF])


@main.command()
@click.argument("text")
def rolling(text: str) -> None:
    """20,000 tokens through a context of 512: shifted, recomputed, and without the first token."""
    llm = jaxllm.load(MODEL, context=CONTEXT)
    tokens = llm.tokenizer.encode(read_text(text)[:200_000])[: 80 * HALF + 1]
    for name, keep, shift in ("shifted", 1, True), ("recomputed", 1, False), ("no first", 0, True):
        steps = windows(llm.model, tokens, keep, shift)
        losses, memory = np.array([(x, psutil.Process().memory_info().rss) for x in steps]).T
        quarters = [f"{np.exp(part.mean()):.2f}" for part in np.array_split(losses, 4)]
        megabytes = [f"{part.max() / 1e6:.0f}" for part in np.array_split(memory, 4)]
        print(
            f"{name}: {np.exp(losses.mean()):.2f}; by quarter {quarters}, {megabytes} MB",
            flush=True,
        )


@main.command()
@click.argument("text")
@click.option("-m", "model", default=MODEL, help="A hub name, a folder, or a shape in configs/.")
@click.option("-w", "kinds", type=click.Choice(FILE_TYPES), multiple=True, default=USUAL)
@click.option("-n", "count", default=4, help="Windows of 512 tokens.")
def quantized(text: str, model: str, kinds: list[str], count: int) -> None:
    """Files that llama.cpp quantized: their perplexity in both engines, and their memory."""
    import llama_cpp

    for weights in kinds:
        path = gguf_of(model, weights)
        llm = jaxllm.load(path, context=CONTEXT)
        peer = llama_cpp.Llama(str(path), n_ctx=CONTEXT, logits_all=True, verbose=False)
        tokens, losses = llm.tokenizer.encode(read_text(text)[: 12_500 * count]), []
        for start in range(0, count * CONTEXT, CONTEXT):
            first, *rest = tokens[start : start + CONTEXT + 1]
            [score] = llm.score([([first], rest)])
            peer.reset()
            peer.eval([first, *rest[:-1]])
            losses.append([-score.logprob / CONTEXT, surprise(peer.scores[:CONTEXT], rest)])
        ours, theirs = np.exp(np.mean(losses, axis=0))
        quality = f"{ours:.3f}, llama.cpp {theirs:.3f}, {ours / theirs - 1:+.2%}"
        memory = f"weights take {llm.model.nbytes / path.stat().st_size:.3f} times the file"
        print(f"{weights}: {quality}; {memory}", flush=True)


@main.command()
@click.argument("text")
def cache(text: str) -> None:
    """Each cache type, over three windows of 2,048."""
    for cache_type in ("f32", "f16", "q8_0"):
        llm = jaxllm.load(MODEL, context=2048, cache_type=cache_type, slots=1)
        print(f"{cache_type}: {perplexity(llm, text, 3, 2048):.4f}", flush=True)


@main.command()
@click.argument("text")
@click.option("-m", "model", default=MODEL, help="A hub name or a folder, with bf16 weights.")
@click.option("-n", "count", default=8, help="Windows of 512 tokens.")
def fast(text: str, model: str, count: int) -> None:
    """`--arithmetic fast` beside the default, on the same windows."""
    perplexities = []
    for arithmetic in ARITHMETICS:
        llm = jaxllm.load(model, context=CONTEXT, arithmetic=arithmetic, slots=1)
        perplexities.append(perplexity(llm, text, count, CONTEXT))
    portable, rounded = perplexities
    print(f"portable: {portable:.4f}, fast: {rounded:.4f}, {rounded / portable - 1:+.3%}")


if __name__ == "__main__":
    main()
