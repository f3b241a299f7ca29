"""jaxllm chat"""

import codecs
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from jaxllm.cli import flags, output, request_flags
from jaxllm.errors import InputError, JaxllmError

if TYPE_CHECKING:
    from jaxllm.api.conversation import Conversation
    from jaxllm.api.stream import Stream

HELP = (
    "/undo, /retry, /reset, /save FILE, /load FILE, /result TEXT (of a tool call), /exit. "
    "Alt-Enter or a final \\ adds a line, Ctrl-C cuts a reply short, and // starts a message "
    "with a slash."
)
_COMMANDS = ("/undo", "/retry", "/reset", "/save", "/load", "/result", "/help", "/exit", "/quit")

log = logging.getLogger("jaxllm")


@click.command(cls=request_flags.RequestCommand, epilog=HELP)
@flags.source_flags
@click.option("-sys", "--system-prompt", help="The system prompt.")
@click.option("-p", "--prompt", help="The first turn.")
@flags.json_flag
@flags.engine_flags
def command(system_prompt: str | None, prompt: str | None, as_json: bool, **values: Any) -> None:
    """Talk with a model. When stdin is not a terminal, each line is a turn."""
    system_prompt, prompt = (
        request_flags.read_prompt(text, None, values["no_escape"])
        for text in (system_prompt, prompt)
    )
    options = request_flags.request_options(values)
    llm = flags.load(values)
    llm.defaults = llm.recommended
    chat = llm.chat(system_prompt=system_prompt, **options)
    terminal = sys.stdin.isatty()
    log.info(f"seed {chat.seed}" + (f"; {HELP}" if terminal else ""))
    if prompt:
        _show(chat.stream(prompt), as_json, terminal)
    for line in _typed_lines() if terminal else _piped_lines():
        if line.strip().lower() in ("/exit", "/quit"):
            break
        try:
            if line.strip() and (reply := _act(chat, line, terminal)):
                _show(reply, as_json, terminal)
        except JaxllmError as error:
            if not terminal:
                raise
            log.error(f"error: {error}")


def _act(chat: "Conversation", line: str, terminal: bool) -> "Stream | None":
    word, _, argument = line.strip().partition(" ")
    match word.lower(), argument.strip():
        case "/retry", "":
            return chat.retry()
        case "/undo", "":
            chat.undo()
        case "/reset", "":
            chat.reset()
        case "/save", path if path:
            chat.save(_path(path))
        case "/load", path if path:
            chat.load(_path(path))
        case "/result", text if text:
            return _give_result(chat, text)
        case name, _ if name in _COMMANDS or (terminal and name[0] == "/" and name[1:].isalpha()):
            if name != "/help":
                raise InputError(f"the commands are {HELP}")
            log.info(HELP)
        case _:
            return chat.stream(line[1:] if line.startswith("//") else line)
    log.info(f"{word.lower()}: the history has {len(chat.messages)} messages")
    return None


def _give_result(chat: "Conversation", text: str) -> "Stream | None":
    """Answers the first call that waits. The model goes on once the last has its result."""
    results = list(itertools.takewhile(lambda x: x["role"] == "tool", reversed(chat.messages)))
    calling = chat.messages[-len(results) - 1] if len(chat.messages) > len(results) else {}
    if not (waiting := calling.get("tool_calls", [])[len(results) :]):
        raise InputError("no tool call is waiting for a result")
    chat.messages.append({"role": "tool", "tool_call_id": waiting[0]["id"], "content": text})
    return None if waiting[1:] else chat.stream()


def _path(typed: str) -> str:
    """As a shell would read it: terminals put quotes around a file that is dropped on them."""
    quoted = len(typed) > 2 and typed[0] == typed[-1] and typed[0] in "'\""
    return os.path.expanduser(typed[1:-1] if quoted else typed)  # noqa: PTH111


def _show(reply: "Stream", as_json: bool, terminal: bool) -> None:
    try:
        with reply:
            output.write_reply(() if as_json else reply)
            reply.completion()
    except KeyboardInterrupt:
        if not terminal:
            raise
    if as_json:
        output.write_json(reply.completion().to_json())
    else:
        output.write("\n")
    if terminal:
        click.echo(err=True)
    else:
        output.report(reply.completion())


def _piped_lines() -> Iterator[str]:
    binary = sys.stdin.buffer
    first = binary.readline()
    wide = first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        if wide:
            lines: Iterator[str] = iter((first + binary.read()).decode("utf-16").split("\n"))
        else:
            lines = codecs.iterdecode(itertools.chain([first], binary), "utf-8-sig")
        for line in lines:
            yield line.rstrip("\r\n")
    except UnicodeDecodeError:
        raise InputError("the input is not UTF-8 text") from None


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def send_unless_continued(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    session: PromptSession[str] = PromptSession(
        "> ", multiline=True, key_bindings=keys, output=create_output(sys.stderr)
    )
    warned = False
    while True:
        try:
            yield session.prompt()
            warned = False
        except KeyboardInterrupt:
            # One that was meant for a reply, and came just too late, must not end the chat.
            empty = not session.default_buffer.text
            if empty and warned:
                return
            if warned := empty:
                log.info("press Ctrl-C again, or Ctrl-D, to leave")
        except EOFError:
            return
