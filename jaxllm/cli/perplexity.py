"""jaxllm perplexity"""

from typing import Any

import click

from jaxllm.cli import flags, output

_ROWS = {
    "perplexity": ("perplexity", ".4f"),
    "reference_perplexity": ("reference's", ".4f"),
    "perplexity_ratio": ("their ratio", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "same_top_token": ("same top token", ".2%"),
}
# What the reference shares with the model. It is never quantized on loading, nor adapted.
_SHARED = ("threads", "backend", "arithmetic", "cache_type", "tensor_parallel")


@click.command()
@flags.source_flags
@click.option("-f", "--file", type=flags.FILE, required=True, help="The text; - is stdin.")
@click.option("--window", type=click.IntRange(min=2), help="Tokens in a window.  [the context]")
@click.option(
    "--stride",
    "--ppl-stride",
    type=click.IntRange(min=1),
    help="Tokens from one window's start to the next.  [the window]",
)
@click.option("--chunks", type=click.IntRange(min=1), help="Stop after this many windows.")
@click.option("--reference", help="A second model, to measure the KL divergence from.")
@flags.json_flag
@flags.engine_flags
def command(
    file: str,
    window: int | None,
    stride: int | None,
    chunks: int | None,
    reference: str | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Measure perplexity on a text, and KL divergence from a second model."""
    from tqdm import tqdm

    from jaxllm.errors import InputError
    from jaxllm.evaluation.perplexity import Windows, divergence, perplexity
    from jaxllm.files.disk import read_text

    text = read_text("/dev/stdin" if file == "-" else file)
    if not text.strip():
        raise InputError(f"{file} is empty")
    if values["context"] is None:
        values["context"] = window
    shared = _SHARED + (("tokenizer", "params") if reference == values["model"] else ())
    theirs = {name: x if name in shared else None for name, x in values.items()}
    llm = flags.load(values, slots=2)
    windows = Windows(llm, text, window, stride, chunks)
    facts = {"windows": len(windows), "window": windows.window, "stride": windows.stride}
    names = {"fingerprint": llm.fingerprint}
    if reference is None:
        running = perplexity(llm, windows)
    else:
        other = flags.load(theirs | {"model": reference, "context": llm.context})
        names["reference_fingerprint"] = other.fingerprint
        running = divergence(llm, other, windows)
    with tqdm(running, total=len(windows), unit="window", leave=False, disable=None) as bar:
        for figures in bar:
            bar.set_postfix_str(f"perplexity {figures['perplexity']:.4f}", refresh=False)
    if as_json:
        output.write_json(figures | facts | names)
        return
    for name, (label, style) in _ROWS.items():
        if name in figures:
            error = figures[f"{name}_error"]
            spread = "" if error is None else f" ± {error:{style}}"
            output.write(f"{label:16}{figures[name]:{style}}{spread}\n")
    layout = "{windows} windows of {window}, stride {stride}".format(**facts)
    output.write(f"{'tokens scored':16}{figures['tokens']} ({layout})\n")
