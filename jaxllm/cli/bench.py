"""jaxllm bench"""

from typing import Any

import click

from jaxllm.cli import flags, output

_COUNT = click.IntRange(min=1)


@click.command()
@flags.source_flags
@click.option("-p", "--n-prompt", "prompt", type=_COUNT, default=512, help="Prefill tokens.  [512]")
@click.option(
    "-n", "--n-gen", "new", type=click.IntRange(min=2), default=64, help="Decode tokens.  [64]"
)
@click.option("-d", "--depth", type=_COUNT, default=1, help="Tokens before the decode starts.  [1]")
@click.option("-r", "--repetitions", "rounds", type=_COUNT, default=3, help="[3]")
@flags.json_flag
@flags.engine_flags
def command(prompt: int, new: int, depth: int, rounds: int, as_json: bool, **values: Any) -> None:
    """Measure prefill and decode speed, bandwidth and memory. -np decodes that many sequences."""
    from jaxllm.evaluation.benchmark import measure

    sequences, threads = values["slots"] or 1, values["threads"]
    if values["context"] is None:
        values["context"] = max(prompt, depth + new)
    if 0 < values["context"] < max(prompt, depth + new):
        raise click.UsageError(f"these sizes need a -c of at least {max(prompt, depth + new)}")
    if values["cells"] is None:
        values["cells"] = max(values["context"], sequences * (depth + new + 16))
    figures = measure(flags.load(values), prompt, new, depth, sequences, rounds, threads)
    if as_json:
        output.write_json(figures)
        return
    output.write(
        "prefill      {prefill_per_second:8.1f} tokens/s\n"
        "decode       {decode_per_second:8.1f} tokens/s\n"
        "bandwidth    {decode_gb_per_second:8.1f} GB/s, {share_of_bandwidth:.0%} of the "
        "{read_gb_per_second:.1f} GB/s that this machine reads\n"
        "overhead     {overhead_share:8.1%} of a decode step is sampling and Python\n"
        "peak memory  {peak_memory_mb:8.0f} MB, with {weights_mb:.0f} of weights and "
        "{cache_mb:.0f} of cache\n".format(**figures)
    )
