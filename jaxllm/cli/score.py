"""jaxllm score"""

import json
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, output, request_flags
from jaxllm.cli.prompts_file import Tags, read_prompts

if TYPE_CHECKING:
    from jaxllm.api import LLM
    from jaxllm.engine.results import Score


@click.command()
@flags.source_flags
@click.option("-p", "--prompt", help="The text that comes first, which is not scored.")
@click.option("-f", "--file", type=flags.FILE, help="The prompt, from a file; - is stdin.")
@click.option("--continuation", help="The text to score, with its leading space if it has one.")
@click.option("--prompts", type=flags.FILE, help="JSON Lines of prompt and continuation.")
@click.option("--chat", is_flag=True, help="Wrap the prompt as a user's turn.")
@click.option("-sys", "--system-prompt", help="A system prompt; implies --chat.")
@click.option("--top-logprobs", type=int, default=0, help="List this many alternatives a token.")
@click.option("--no-escape", is_flag=True, help="Leave \\n, \\t and the like as typed.")
@flags.json_flag
@flags.engine_flags
@flags.adapter_flags
def command(
    prompts: str | None, top_logprobs: int, no_escape: bool, as_json: bool, **values: Any
) -> None:
    """Give the log-probability of each token of a continuation. --prompts implies --json."""
    from tqdm import tqdm

    from jaxllm.engine.prompts import for_pairs
    from jaxllm.options import MAX_ALTERNATIVES, merge, number

    number("--top-logprobs", top_logprobs, 0, MAX_ALTERNATIVES)
    prompt = request_flags.read_prompt(values["prompt"], values["file"], no_escape)
    continuation = request_flags.read_prompt(values["continuation"], None, no_escape)
    system_prompt = request_flags.read_prompt(values["system_prompt"], None, no_escape)
    shared = {"chat": values["chat"] or None, "system_prompt": system_prompt}
    tags: Tags = {}
    if prompts is None and prompt is not None and continuation is not None:
        pairs = {"the text": {"prompt": prompt, "continuation": continuation}}
    elif prompts is not None and prompt is None and continuation is None:
        pairs, tags = read_prompts(prompts)
    else:
        raise click.UsageError("give either a prompt and --continuation, or --prompts")

    llm = flags.load(values, slots=1 if prompts is None else 8)
    pairs = {label: merge(shared, pair) for label, pair in pairs.items()}
    outputs = llm.engine.run(for_pairs(llm.engine.inputs, pairs, top_logprobs))
    quiet = True if prompts is None else None
    bar = tqdm(outputs, total=len(pairs), unit="pair", leave=False, disable=quiet)
    with closing(outputs), bar:
        for score, label in zip((x.check().score() for x in bar), pairs, strict=True):
            with bar.external_write_mode():
                if as_json or prompts is not None:
                    output.write_json(tags.get(label, {}) | score.to_json())
                else:
                    output.write(_by_token(llm, score))


def _by_token(llm: "LLM", score: "Score") -> str:
    def shown(token: int) -> str:
        return json.dumps(llm.tokenizer.decode([token], special=True), ensure_ascii=False)

    lines = []
    for index, (token, logprob) in enumerate(zip(score.tokens, score.logprobs, strict=True)):
        top = score.top_logprobs[index] if score.top_logprobs else ()
        others = "  ".join(f"{shown(other)} {value:.2f}" for other, value in top)
        lines.append(f"{logprob:10.4f}  {shown(token):16}  {others}".rstrip())
    lines.append(f"{score.logprob:10.4f}  in all; {'greedy' if score.greedy else 'not greedy'}")
    return "\n".join(lines) + "\n"
