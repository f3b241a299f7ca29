"""jaxllm bench"""

from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, output

if TYPE_CHECKING:
    from jaxllm.checkpoints import Checkpoint

_COUNT = click.IntRange(min=1)
_REPORT = (
    "prefill      {prefill_per_second:8.1f} tokens/s\n"
    "arithmetic   {prefill_tflops:8.3f} TFLOP/s, {share_of_matmul:.0%} of the "
    "{matmul_tflops:.3f} of XLA's large matrix product\n"
    "decode       {decode_per_second:8.1f} tokens/s\n"
    "bandwidth    {decode_gb_per_second:8.1f} GB/s, {share_of_bandwidth:.0%} of the "
    "{read_gb_per_second:.1f} GB/s that this machine reads, {share_of_copy_bandwidth:.0%} of the "
    "{copy_gb_per_second:.1f} that it copies\n"
    "overhead     {overhead_share:8.1%} of a decode step is sampling and Python\n"
    "peak memory  {peak_memory_mb:8.0f} MB, with {weights_mb:.0f} of weights and "
    "{cache_mb:.0f} of cache\n"
)
_BATCH_REPORT = (
    "batch {batch:<6} {batch_per_second:8.1f} tokens/s at a depth of {batch_depth}, "
    "{batch_gain:.1f} times the decode above, with {batch_overhead_share:.0%} overhead\n"
)


@click.command()
@flags.source_flags
@click.option(
    "--random-weights",
    "shape",
    is_flag=False,
    flag_value="",
    metavar="[SHAPE]",
    help="Make up the weights of a config.json, named here or by -m.",
)
@click.option("-p", "--n-prompt", "prompt", type=_COUNT, default=512, help="Prefill tokens.  [512]")
@click.option(
    "-n", "--n-gen", "new", type=click.IntRange(min=2), default=64, help="Decode tokens.  [64]"
)
@click.option("-d", "--depth", type=_COUNT, default=1, help="Tokens before the decode starts.  [1]")
@click.option("-r", "--repetitions", "rounds", type=_COUNT, default=3, help="[3]")
@click.option("--batch", type=_COUNT, help="Also decode this many sequences at once.")
@click.option("--batch-depth", type=_COUNT, default=512, help="The depth of those.  [512]")
@flags.json_flag
@flags.engine_flags
def command(
    shape: str | None,
    prompt: int,
    new: int,
    depth: int,
    rounds: int,
    batch: int | None,
    batch_depth: int,
    as_json: bool,
    **values: Any,
) -> None:
    """Measure prefill and decode speed, bandwidth and memory. -np decodes that many sequences."""
    from jaxllm.diagnostics.benchmark import decode_step, measure

    sequences, threads = values["slots"] or 1, values["threads"]
    decodes = [(sequences, depth), (batch, batch_depth)] if batch else [(sequences, depth)]
    longest = max(prompt, *(start + new for _, start in decodes))
    if values["context"] is None:
        values["context"] = longest
    if 0 < values["context"] < longest:
        raise click.UsageError(f"these sizes need a -c of at least {longest}")
    if values["cells"] is None:
        values["cells"] = max(values["context"], *(n * (start + new + 16) for n, start in decodes))
    if batch:
        values["slots"] = max(sequences, batch)
    if shape is not None:
        values["model"] = _random_model(shape, values)
    llm = flags.load(values)
    figures = measure(llm, prompt, new, depth, sequences, rounds, threads)
    if batch:
        step, overhead = decode_step(llm, new, batch_depth, batch, rounds)
        figures["batch_per_second"], figures["batch_overhead_share"] = batch / step, overhead
        figures["batch_gain"] = batch / step / figures["decode_per_second"]
    if as_json:
        output.write_json(figures)
    else:
        report = _REPORT + (_BATCH_REPORT if batch else "")
        output.write(report.format(batch=batch, batch_depth=batch_depth, **figures))


def _random_model(shape: str, values: flags.Values) -> "Checkpoint":
    from jaxllm.diagnostics.random_weights import random_checkpoint

    if bool(shape) == bool(values["model"]):
        raise click.UsageError("name one shape, such as configs/models/llama-3.2-1b.json")
    return random_checkpoint(shape or values["model"], values["quantize"])
