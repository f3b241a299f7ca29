"""jaxllm finetune"""

import logging
from typing import Any

import click

from jaxllm.cli import flags, output

_recipe_flags = flags.Flags(
    ("--steps", "steps", int, "Updates in all.  [200]"),
    ("-b --batch-size", "batch_size", int, "Examples in each update.  [8]"),
    ("-lr --learning-rate", "learning_rate", float, "Adam's, at its peak.  [0.0002]"),
    ("--rank", "rank", int, "The adapter's rank.  [8]"),
    ("--alpha", "alpha", float, "The adapter counts alpha / rank times.  [16]"),
    ("--attention-only", "attention_only", bool, "Leave the MLPs as they are."),
    ("-c --ctx-size", "context", int, "The most tokens in one example.  [512]"),
    ("-s --seed", "seed", int, "For the first weights and the order of the examples.  [0]"),
)


@click.command()
@flags.source_flags
@click.option("-f", "--file", "data", required=True, type=flags.FILE, help="The examples.")
@click.option("-o", "--output", "folder", required=True, type=flags.FILE, help="A new folder.")
@click.option("--held-out", type=flags.FILE, help="Examples to measure on.  [a tenth of -f]")
@_recipe_flags
@click.option("--save-every", type=click.IntRange(min=1), default=50, help="In steps.  [50]")
@click.option("--chat-template-file", "template", type=flags.FILE, help="In place of the model's.")
@flags.json_flag
def command(data: str, folder: str, template: str | None, as_json: bool, **values: Any) -> None:
    """Train a LoRA adapter, which --lora and PEFT load.

    Each line of the examples is a JSON object with "messages" or "text". After an interruption,
    the same command goes on from the last checkpoint.
    """
    from jaxllm.checkpoints import open_checkpoint
    from jaxllm.files.disk import read_text
    from jaxllm.finetune.training import Recipe, train

    name, source = flags.take_source(values)
    recipe = Recipe(**_recipe_flags.take(values))
    values["chat_template"] = template and read_text(template)
    base = open_checkpoint(name, context=recipe.context, **source)
    for report in train(base, data, folder, recipe, base_name=name, **values):
        if as_json:
            output.write_json(report._asdict())
            continue
        step, training, held_out = report
        line = f"step {step:{len(str(recipe.steps))}}  held-out loss {held_out:.4f}"
        output.write(f"{line}\n" if training is None else f"{line}  training loss {training:.4f}\n")
    logging.getLogger("jaxllm").info(f"wrote the adapter; use it with --lora {folder}")
