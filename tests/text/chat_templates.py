"""A small template for each way to spell thoughts and calls. `f` is the function of a call."""

LISTING = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
THOUGHT = (
    "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content is defined }}"
)
OPENED = "{{ '<think>\n' }}"
_EACH = "{% for k, v in f.arguments.items() %}"
_RAW = "{{ v | tojson if v is mapping else v }}"


def chatml(call, *, listing=LISTING, thought="", opening="", before="", after=""):
    return (
        listing + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}" + thought
        + "{{ m.content }}{% if m.tool_calls %}" + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}" + after
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}" + opening + "{% endif %}"
    )  # fmt: skip


_TAGGED = "{{ '\n' if m.content or not loop.first }}<tool_call>\n{{ f | tojson }}\n</tool_call>"
_XML = (
    "{{ '\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\n" + _EACH
    + "<parameter={{ k }}>\n" + _RAW + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)  # fmt: skip
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ value(x) }}"
    "{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}"
    "{{ value(x) }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "Effort: {{ reasoning_effort or 'medium' }}{% for m in messages %}"
    "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{{ raise_exception('both') if m.content and m.thinking and m.tool_calls }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ ' to=functions.' + f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}<|channel|>final<|message|>{{ m.content }}"
    "<|return|>{% endif %}{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}{# <|constrain|> #}"
)

# Those that render calls.
RENDERING = {
    "json in tags": chatml(_TAGGED, thought=THOUGHT),
    "xml": chatml(_XML, thought=THOUGHT, opening=OPENED, before="{{ '\n\n' if m.content }}"),
    "keys and values": chatml(
        "<tool_call>{{ f.name }}" + _EACH + "<arg_key>{{ k }}</arg_key><arg_value>"
        "{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
    ),
    "typed values": chatml(
        '<invoke name="{{ f.name }}">' + _EACH + '<value of="{{ k }}" string="'
        '{{ (v is string) | tojson }}">' + _RAW + "</value>{% endfor %}</invoke>",
        before="<calls>",
        after="</calls>",
    ),
    "control tokens with ids": chatml(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]"
        "{{ c.id if c.id | length == 9 else raise_exception('id') }}"
        "[ARGS]{{ f.arguments | tojson }}"
    ),
    "a list with ids last": chatml(
        "{{ ', ' if not loop.first }}{{ dict(f, id=c.id) | tojson }}",
        before="[TOOL_CALLS][",
        after="]",
    ),
    "gemma": chatml(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        listing=_GEMMA_VALUE + LISTING,
        thought="{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' if m.reasoning }}",
    ),
    "python": chatml(
        "{{ ', ' if not loop.first }}{{ f.name }}(" + _EACH + "{{ ', ' if not loop.first }}{{ k }}="
        "{{ v | tojson if v is string else v }}{% endfor %})",
        before="<|tool_call_start|>[",
        after="]<|tool_call_end|>",
    ),
    "harmony": HARMONY,
    "bare json": chatml(
        "{{ raise_exception('one call') if not loop.first }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "arguments as text, no list of tools": chatml(
        "<|call_begin|>{{ f.name + '<|sep|>' + f.arguments }}<|call_end|>", listing=""
    ),
}

# Those that leave the calls to us, and how a call to `weather` with the city Oslo is then spelled.
_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
SILENT = {
    "no tools at all": (chatml("", listing=""), f"<tool_call>\n{_JSON}\n</tool_call>"),
    "smollm3": (
        chatml("", listing="{{ xml_tools ~ ' in <tool_call>' if xml_tools }}"),
        f"<tool_call>\n{_JSON}\n</tool_call>",
    ),
    "lfm2": (
        chatml("", listing=LISTING + "{# <|tool_call_start|> <|tool_call_end|> #}"),
        '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>',
    ),
    "granite 3": (chatml("", listing=LISTING + "Use <|tool_call|>."), f"<|tool_call|>[{_JSON}]"),
    "phi-4-mini": (
        chatml(
            "",
            listing="{{ '<|tool|>' + messages[0].tools + '<|/tool|>' if messages[0].tools }}"
            "{# <|tool_call|> <|/tool_call|> #}",
        ),
        f"<|tool_call|>[{_JSON}]<|/tool_call|>",
    ),
    "olmo 3": (
        chatml("", listing="{{ '<functions>' + messages[0].functions if messages[0].functions }}"),
        '<function_calls>weather(city="Oslo")</function_calls>',
    ),
    "a spelling that cannot be read": (
        chatml("{{ f.name }}" + _EACH + " {{ k }}={{ v }}{% endfor %}"),
        f"<tool_call>\n{_JSON}\n</tool_call>",
    ),
}
