"""Makes an engine say what a test wants, with nothing to compile."""

import contextlib
from unittest import mock

from jaxllm.engine.sequence import Sequence

# ChatML with thoughts, and calls as JSON in tags.
THINKING = (
    "{% if tools %}<|im_start|>system\nTools: "
    "{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{{ '\n' }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n"
    "</think>{{ '\n\n' }}{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
    "{{ '<think>\n' if opens_thought }}{% endif %}"
)


@contextlib.contextmanager
def scripted(llm, *replies):
    """Each new request says the next reply, text or token ids, and ends. The last one repeats.

    The drawn token is replaced on the host. A grammar still checks it, and fails if it is wrong.
    """
    tokenizer, append, scripts = llm.tokenizer, Sequence.append, {}
    end = tokenizer.special_ids.get("<|im_end|>", -1)
    end = end if end in tokenizer.end_tokens else min(tokenizer.end_tokens)

    def say(sequence, chunk):
        if sequence not in scripts:
            reply = replies[min(len(scripts), len(replies) - 1)]
            ids = tokenizer.encode(reply, add_special=False) if isinstance(reply, str) else reply
            scripts[sequence] = iter(ids)
        return append(sequence, chunk._replace(token=next(scripts[sequence], end)))

    with llm.engine.paused() as core:
        no_bursts = mock.patch.object(core.scheduler.lookahead, "burst", 0)
    with no_bursts, mock.patch.object(Sequence, "append", say):
        yield
