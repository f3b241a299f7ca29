"""jaxllm generate"""

import contextlib
import logging
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, output, request_flags
from jaxllm.cli.prompts_file import Tags, read_prompts
from jaxllm.errors import JaxllmError

if TYPE_CHECKING:
    from jaxllm.api import LLM

cache_flags = flags.Flags(
    ("--prompt-cache", "path", flags.FILE, "Reuse and save evaluated tokens in this file."),
    ("--prompt-cache-all", "save_all", bool, "Save the output too."),
    ("--prompt-cache-ro", "read_only", bool, "Never write that file."),
    ("--prompt-cache-out", "out", flags.FILE, "Write this file instead."),
)


@click.command(cls=request_flags.RequestCommand)
@flags.source_flags
@click.option("-p", "--prompt", help="The text to continue.")
@click.option("-f", "--file", type=flags.FILE, help="The prompt, from a file; - is stdin.")
@click.option("--prompts", type=flags.FILE, help="JSON Lines, each with a prompt and any options.")
@click.option("--chat", is_flag=True, help="Wrap the prompt as a user's turn.")
@click.option("-sys", "--system-prompt", help="A system prompt; implies --chat.")
@click.option("--samples", type=click.IntRange(min=1), help="Completions of each prompt.  [1]")
@click.option("--no-display-prompt", is_flag=True, help="Do not echo a raw prompt.")
@flags.json_flag
@cache_flags
@flags.engine_flags
@flags.adapter_flags
def command(
    prompts: str | None, samples: int | None, no_display_prompt: bool, as_json: bool, **values: Any
) -> None:
    """Continue a prompt, or many."""
    from jaxllm.api.cache_file import PromptCache
    from jaxllm.options import CHAT_OPTIONS

    prompt = request_flags.read_prompt(values["prompt"], values["file"], values["no_escape"])
    system_prompt = request_flags.read_prompt(values["system_prompt"], None, values["no_escape"])
    options = request_flags.request_options(values)
    chat = values["chat"] or system_prompt is not None or bool(options.keys() & CHAT_OPTIONS)
    options |= {"chat": chat or None, "system_prompt": system_prompt}
    cache = PromptCache(**given) if (given := cache_flags.take(values)) else None
    if prompts is not None and prompt is not None:
        raise click.UsageError("give either one prompt or --prompts")
    if prompts is None and prompt is None and not cache:
        raise click.UsageError("give a prompt with -p, -f or --prompts")
    many = prompts is not None or samples not in (None, 1)
    if many and cache:
        raise click.UsageError("a prompt cache serves one completion of one prompt")

    batch: dict[str, Any] = {"the prompt": prompt}
    tags: Tags = {}
    if prompts is not None:
        batch, tags = read_prompts(prompts)
    llm = flags.load(values, slots=8 if many else 1)
    llm.defaults = llm.recommended
    if many:
        return _many(llm, batch, tags, options | {"n": samples}, as_json or bool(tags))

    with llm.stream(prompt, prompt_cache=cache, **options) as stream:
        if not (as_json or chat or no_display_prompt):
            output.write(stream.prompt_text if prompt is None else prompt)
        output.write_reply(() if as_json else stream)
        completion = stream.completion()
    if as_json:
        output.write_json(completion.to_json())
    else:  # A file gets the text and nothing more, so that it can be fed back or added to.
        click.echo(err=not sys.stdout.isatty())
    return output.report(completion)


def _many(
    llm: "LLM", batch: dict[str, Any], tags: Tags, options: dict[str, Any], as_json: bool
) -> None:
    from tqdm import tqdm

    from jaxllm.engine.prompts import for_prompts
    from jaxllm.options import Options, merge

    log = logging.getLogger("jaxllm")
    seed = Options.parse({"seed": options.get("seed")}).seed
    requests = for_prompts(llm.engine.inputs, batch, merge(llm.defaults, options, {"seed": seed}))
    labels = [label for label, line in batch.items() for _ in range(_samples(line, options))]
    started, failures, totals = time.perf_counter(), 0, Counter[str]()
    with contextlib.closing(llm.engine.run(requests)) as outputs:
        completions = (each.completion() for each in outputs)
        bar = tqdm(completions, total=len(requests), unit="completion", leave=False, disable=None)
        for completion, label in zip(bar, labels, strict=True):
            with bar.external_write_mode():
                if as_json:
                    output.write_json(tags.get(label, {}) | completion.to_json())
                else:
                    output.write(completion.text + "\n")
                if completion.error:
                    log.warning(f"{label}: {completion.error}")
                    failures += 1
            totals.update(completion.timings)
    rate = totals["predicted_n"] / (time.perf_counter() - started)
    seeds = {request.options.seed for request in requests}
    parts = [
        f"{len(requests)} completions",
        f"prompts {totals['cache_n']} cached + {totals['prompt_n']} tokens",
        f"{totals['predicted_n']} generated at {rate:.1f}/s in all",
        *output.acceptance(totals["draft_n"], totals["draft_n_accepted"]),
        f"seed {seeds.pop()}" if len(seeds) == 1 else "--json shows each one's seed",
    ]
    log.info(", ".join(parts))
    if failures:
        raise JaxllmError(f"{failures} of {len(requests)} completions failed")


def _samples(line: Any, options: dict[str, Any]) -> int:
    own = line.get("n") if isinstance(line, dict) else None
    return int(own or options["n"] or 1)
