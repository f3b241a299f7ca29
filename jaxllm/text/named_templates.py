"""Chat templates for models that bring none, under llama.cpp's names for them."""

_LLAMA2 = """\
{%- set has_system = messages[0]['role'] == 'system' -%}
{%- for message in messages[1 if has_system else 0:] -%}
  {%- if message['role'] != ['user', 'assistant'][loop.index0 % 2] -%}
    {{- raise_exception('Llama 2 needs user and assistant to take turns') -}}
  {%- elif message['role'] == 'assistant' -%}
    {{- ' ' + message['content'] | trim + ' ' + eos_token -}}
  {%- elif loop.first and has_system -%}
    {%- set system = '<<SYS>>\\n' + messages[0]['content'] + '\\n<</SYS>>\\n\\n' -%}
    {{- bos_token + '[INST] ' + (system + message['content']) | trim + ' [/INST]' -}}
  {%- else -%}
    {{- bos_token + '[INST] ' + message['content'] | trim + ' [/INST]' -}}
  {%- endif -%}
{%- endfor -%}"""
_LLAMA3 = """\
{{- bos_token -}}
{%- for message in messages -%}
  {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' -}}
  {{- message['content'] | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' -}}
{%- endif -%}"""
_CHATML = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}"""

NAMED_TEMPLATES = {"chatml": _CHATML, "llama2": _LLAMA2, "llama3": _LLAMA3}
