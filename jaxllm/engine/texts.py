"""What turns a request's tokens into text."""

from jaxllm.engine.request import Request
from jaxllm.text.reply_stream import ReplyStream
from jaxllm.text.stream import TextStream
from jaxllm.text.tokenizer import Tokenizer

Text = TextStream | ReplyStream


def text_stream(tokenizer: Tokenizer, request: Request) -> Text:
    """It stands where the request's saved text left off, if it has one."""
    options, start = request.options, request.grammar_start
    if request.reply is None:
        return TextStream(tokenizer, options.stop, special=options.special, held=request.held)
    stream = ReplyStream(
        tokenizer,
        request.reply,
        options.stop,
        special=options.special,
        formatted=options.grammar is not None,
        seed=(options.seed, options.sample, request.tokens[:start]),
    )
    stream.replay(request.tokens[start:])
    return stream
