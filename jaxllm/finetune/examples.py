"""From JSON Lines of chats or texts to runs of tokens, with those to be learned marked."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxllm.api import LLM
from jaxllm.errors import InputError, located
from jaxllm.files.disk import read_json_lines
from jaxllm.options import Options
from jaxllm.text.prefix import common_prefix

_PROMPT_FIELDS = ("tools", "enable_thinking", "reasoning_effort", "chat_template_kwargs")
_MOST_IN_A_RUN = 16  # examples, each of which has its own state in a recurrent layer


class Example(NamedTuple):
    tokens: list[int]
    learned: list[bool]  # for each token, whether predicting it counts in the loss


class Packed(NamedTuple):
    """Examples end to end, and then padding."""

    tokens: Int[np.ndarray, " width"]
    targets: Int[np.ndarray, " width"]
    learned: Bool[np.ndarray, " width"]
    starts: Int[np.ndarray, " sequences"]  # of each example, and then `width` for each absent one


def read_examples(path: str | os.PathLike[str], llm: LLM) -> list[list[Example]]:
    """Each line's examples, none longer than the context."""
    lines, cut = [], []
    for number, record in read_json_lines(path).items():
        with located(f"{path}, line {number}"):
            if (record.get("messages") is None) == (record.get("text") is None):
                raise InputError('a line needs either "messages" or "text"')
            is_chat = record.get("text") is None
            examples = _chat(record, llm) if is_chat else _text(record["text"], llm)
            if any(max(example.tokens) >= llm.model.config.vocab_size for example in examples):
                raise InputError("it has a token that lies outside the model's vocabulary")
        if any(len(example.tokens) > llm.context for example in examples):
            cut.append(number)
        fitting = (Example(e.tokens[: llm.context], e.learned[: llm.context]) for e in examples)
        lines.append([example for example in fitting if any(example.learned)])
    if cut:
        logging.getLogger("jaxllm").warning(
            f"{path}: cut {len(cut)} of {len(lines)} lines, first line {cut[0]}, "
            f"to the context (-c) of {llm.context} tokens"
        )
    if not any(lines):
        raise InputError(f"{path} has no answer within the context (-c) of {llm.context} tokens")
    return [examples for examples in lines if examples]


def run_width(examples: Iterable[Example], context: int) -> int:
    """Enough for the longest, whose last token is only a target."""
    return min(-(-max(len(example.tokens) - 1 for example in examples) // 64) * 64, context)


def pack(examples: Iterable[Example], width: int) -> Iterator[Packed]:
    """Runs of one width, so that one program is compiled and memory holds one at a time."""
    rows: list[tuple[int, int, bool]] = []
    starts: list[int] = []

    def padded() -> Packed:
        tokens, targets, learned = np.pad(np.int32(rows), [(0, width - len(rows)), (0, 0)]).T  # type: ignore[arg-type]
        every = np.array(starts + [width] * (_MOST_IN_A_RUN - len(starts)), np.int32)
        return Packed(tokens, targets, learned > 0, every)

    for tokens, learned in examples:
        if len(rows) + len(tokens) - 1 > width or len(starts) == _MOST_IN_A_RUN:
            yield padded()
            rows, starts = [], []
        starts.append(len(rows))
        rows += zip(tokens, tokens[1:], learned[1:], strict=False)
    yield padded()


def _text(text: Any, llm: LLM) -> list[Example]:
    """The text and an end token, in windows that overlap by one so that no target is lost."""
    if not isinstance(text, str) or not text:
        raise InputError(f'"text" must be some text, not {text!r:.40}')
    tokenizer = llm.tokenizer
    tokens = tokenizer.encode(text)
    end = tokenizer.special_ids.get(tokenizer.special_tokens.get("eos_token", ""))
    if end is not None and tokens[-1:] != [end]:
        tokens.append(end)
    windows = (tokens[at : at + llm.context] for at in range(0, len(tokens) - 1, llm.context - 1))
    return [Example(window, [False] + [True] * (len(window) - 1)) for window in windows]


def _chat(record: Mapping[str, Any], llm: LLM) -> list[Example]:
    """Each answer is learned after just the tokens that would prompt it in a conversation.

    That makes one example, unless the template rewrites earlier turns, as some do with reasoning.
    """
    messages, settings = record["messages"], {x: record.get(x) for x in _PROMPT_FIELDS}
    if isinstance(messages, list):
        messages = list(map(_with_plain_role, messages))

    def encode(turns: Any, opens: bool) -> list[int]:
        options = Options.parse(settings | {"add_generation_prompt": opens})
        return llm.engine.inputs.chat_prompt(turns, options).tokens

    encode(messages, False)  # checks them all
    examples: list[Example] = []
    for turn, message in enumerate(messages):
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            raise InputError(f"the role {message['role']!r:.40} is not system, user or assistant")
        if message["role"] != "assistant" or not turn:
            continue
        tokens = encode(messages[: turn + 1], False)
        start = max(1, common_prefix(encode(messages[:turn], True), tokens))
        while len(tokens) > start and llm.tokenizer.token_bytes(tokens[-1]).isspace():
            tokens.pop()  # the template's own line end, after the token that ends the turn
        learned = [place >= start for place in range(len(tokens))]
        if examples and common_prefix(examples[-1].tokens, tokens) == len(examples[-1].tokens):
            earlier = examples.pop().learned
            learned[: len(earlier)] = earlier
        examples.append(Example(tokens, learned))
        if len(tokens) > llm.context:
            break
    if not examples:
        raise InputError("the chat has no answer from the assistant to learn")
    return examples


def _with_plain_role(message: Any) -> Any:
    role = message.get("role") if isinstance(message, dict) else None
    return message | {"role": role.strip().lower()} if isinstance(role, str) else message
