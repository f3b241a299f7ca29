"""What the tests of thoughts and tool calls share: a vocabulary for any template, and checks."""

import json
import re

import tokenizers

from jaxllm.errors import InputError
from jaxllm.text import markup
from jaxllm.text.chat import ChatFormat, ChatOptions
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.reply import gather
from jaxllm.text.reply_grammar import reply_grammar
from jaxllm.text.reply_stream import ReplyStream
from jaxllm.text.template import ChatTemplate, tokens_of
from jaxllm.text.tokenizer import Tokenizer

USER = {"role": "user", "content": "Hello"}
ENDS = ("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>")
CONTROLS = r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]"

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "A city."},
        "days": {"type": "integer", "description": "How many.", "minimum": 1},
        "exact": {"type": "boolean", "description": "Or roughly."},
        "more": {
            "type": "object",
            "description": "The rest.",
            "properties": {"tags": {"type": "array", "items": {"type": "string"}}},
        },
        "unit": {"type": "string", "description": "A unit.", "enum": ["C", "F"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": schema}}
    for name, schema in [
        ("weather", PARAMETERS),
        ("weather_now", {"type": "object", "properties": {}}),
    ]
]
ARGUMENTS = {
    "city": "12 <b>{Tromsø},\n🚲 ",
    "days": 12,
    "exact": True,
    "more": {"tags": ["a", "b: ]"]},
    "unit": "C",
}


def calls_of(*pairs):
    return [
        {"id": f"call0000{index}", "type": "function", "function": {"name": x, "arguments": y}}
        for index, (x, y) in enumerate(pairs)
    ]


def byte_tokenizer(controls, ends=ENDS):
    """A token for each byte, so that a reply is cut at every boundary there is."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    alphabet = {piece: id for id, piece in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.add_special_tokens(sorted({"<s>", "</s>", *controls}))
    ids = [id for end in ends if (id := backend.token_to_id(end)) is not None]
    return Tokenizer(
        backend, end_tokens=ids, special_tokens={"bos_token": "<s>", "eos_token": "</s>"}
    )


class Model:
    """All of a model that text needs."""

    def __init__(self, source, tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer(re.findall(CONTROLS, source))
        self.chat = ChatFormat(ChatTemplate(source, self.tokenizer))
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.vocab_size)

    def prompt(self, messages, **options):
        return self.chat.prompt(messages, ChatOptions(**options))

    def tokens(self, text):
        if not isinstance(text, str):
            return text
        marked = self.chat.template.mark(markup.plain(text))
        return tokens_of(marked, self.tokenizer)

    def matcher(self, reply, grammar=None):
        return self.compiler.matcher(reply_grammar(reply, grammar, self.tokenizer))

    def allows(self, reply, text, grammar=None):
        matcher = self.matcher(reply, grammar)
        try:
            for token in [*self.tokens(text), min(self.tokenizer.end_tokens)]:
                if not matcher.mask()[token // 32] >> token % 32 & 1:
                    return False
                matcher.accept(token)
        except InputError:
            return False
        return True

    def read(self, reply, text, **details):
        """The whole text, the reasoning, the content and the calls."""
        stream, shown, deltas = ReplyStream(self.tokenizer, reply, **details), "", []
        for token in self.tokens(text):
            shown += stream.push(token)
            deltas += stream.take_deltas()
        return shown + stream.flush(), *gather([*deltas, *stream.take_deltas()])

    def written(self, turn, *after, **options):
        """What the model must write for the template to render this turn."""
        prompt, _ = self.prompt([USER], **options)
        whole, _ = self.prompt([USER, turn, *after], add_generation_prompt=False, **options)
        assert whole.startswith(prompt)
        return self.before_end(whole[len(prompt) :])

    def before_end(self, text):
        for spelling, id in self.tokenizer.special_ids.items():
            if id in self.tokenizer.end_tokens:
                text = text.partition(markup.control(spelling))[0]
        return text


def check_turn(model, text, turn, **options):
    """The grammar allows the text, which reads as the turn. Returns the turn as it was read."""
    _, reply = model.prompt([USER], **options)
    assert model.allows(reply, text), text
    shown, reasoning, content, calls = model.read(reply, text)
    assert shown == markup.plain(text)
    assert (reasoning, content) == (turn.get("reasoning_content"), turn["content"])
    functions = [call["function"] for call in turn.get("tool_calls", [])]
    assert [{"name": x.name, "arguments": json.loads(x.arguments)} for x in calls] == functions
    sent = [{"id": x.id, "function": {"name": x.name, "arguments": x.arguments}} for x in calls]
    return turn | {"tool_calls": sent}


def check_round_trip(model, turn, *after, **options):
    text = model.written(turn, **options)
    assert model.written(check_turn(model, text, turn, **options), *after, **options) == text
