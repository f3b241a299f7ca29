"""jaxllm tokenize"""

import click

from jaxllm.cli import flags, output, request_flags


@click.command()
@click.option("-m", "--model", required=True, help="A hub name, a folder or a file.")
@click.option("--tokenizer", type=flags.FILE, help="A tokenizer that is kept elsewhere.")
@click.option("-p", "--prompt", help="The text.")
@click.option("-f", "--file", type=flags.FILE, help="The text, from a file; - is stdin.")
@click.option("--ids", is_flag=True, help="Print only the ids, as a list.")
@click.option("--no-bos", is_flag=True, help="Add no start token.")
@click.option("--no-parse-special", is_flag=True, help="Treat the text of control tokens as text.")
@click.option("--no-escape", is_flag=True, help="Leave \\n, \\t and the like in -p as typed.")
@flags.json_flag
def command(
    model: str,
    tokenizer: str | None,
    prompt: str | None,
    file: str | None,
    ids: bool,
    no_bos: bool,
    no_parse_special: bool,
    no_escape: bool,
    as_json: bool,
) -> None:
    """Show the tokens of a text."""
    from jaxllm.checkpoints import open_tokenizer

    text = request_flags.read_prompt(prompt, file, no_escape)
    if text is None:
        raise click.UsageError("give a text with -p or -f")
    vocabulary = open_tokenizer(model, tokenizer=tokenizer)
    tokens = vocabulary.encode(text, add_special=not no_bos, parse_special=not no_parse_special)
    pieces = [vocabulary.token_bytes(id).decode(errors="backslashreplace") for id in tokens]
    if ids:
        output.write_json(tokens)
    elif as_json:
        output.write_json({"tokens": tokens, "pieces": pieces})
    else:
        output.write(
            "".join(f"{id:7} {piece!r}\n" for id, piece in zip(tokens, pieces, strict=True))
        )
