"""Extending a chat template that drops tools or calls. The model's own template still writes every turn.

Calls are then written as `[down(child=2)]`, which transformers and vLLM (as `pythonic`) both parse.
That is 9 of SmolLM2's tokens, where a call in JSON is 28.
"""

import re
from contextlib import suppress
from itertools import product
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from agents.formats.chat import Chat
from agents.formats.responses import response_template
from tree_tasks.errors import InputError
from tree_tasks.text.messages import tool_schemas
from tree_tasks.text.prompts import conversation, sample_episode

_TOOLS = """\
  {%- if loop.first and tools -%}
    {%- set listed = 'Call tools as [name(argument=value)]. These are the tools:\\n' ~ (tools | tojson) -%}
    {%- set parts = [new.content, listed] if new.role == 'system' else [listed, new.content] -%}
    {%- set new.content = parts | join('\\n\\n') -%}
  {%- endif -%}
"""
_CALLS = """\
  {%- set calls -%}
    {%- for call in message.tool_calls or [] -%}
      {{- ('[' if loop.first else ', ') ~ call.function.name ~ '(' -}}
      {%- for name, value in call.function.arguments.items() if value is not none -%}
        {{- ('' if loop.first else ', ') ~ name ~ '=' ~ (value | tojson) -}}
      {%- endfor -%}
      {{- ')]' if loop.last else ')' -}}
    {%- endfor -%}
  {%- endset -%}
  {%- set new.content = new.content ~ calls -%}
  {%- set new.rest = {} -%}
"""
_RESULTS_FROM_USER = """\
  {%- set new.role = 'user' if new.role == 'tool' else new.role -%}
"""
_RULES_FROM_USER = """\
  {%- if loop.index == 2 and messages[0].role == 'system' -%}
    {%- set new.content = new.chat[0].content ~ '\\n\\n' ~ new.content -%}
    {%- set new.chat = [] -%}
  {%- endif -%}
"""
_REWRITING = """\
{%- set new = namespace(chat=[]) -%}
{%- for message in messages -%}
  {%- set new.role = message.role -%}
  {%- set new.content = message.content or '' -%}
  {%- set new.rest = message -%}
PARTS  {%- set new.chat = new.chat + [dict(new.rest, role=new.role, content=new.content)] -%}
{%- endfor -%}
{%- set messages = new.chat -%}
"""


def extend_template(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig = None) -> None:
    """Make a tokenizer show tools, calls and results, and parse calls. `config` is its model's."""
    from trl.chat_template_utils import get_training_chat_template

    if not tokenizer.chat_template:
        raise InputError("format chat needs a model with a chat template, such as an Instruct model.")
    own, parser = tokenizer.get_chat_template(tools=tool_schemas(3)), response_template(tokenizer, config)
    marked = own
    with suppress(ValueError):  # TRL's version marks the replies for `SFTTrainer`, and only ever grows.
        marked = get_training_chat_template(tokenizer) or own
    # Calls in a syntax that nothing parses are as good as dropped.
    extensions = [
        *([_TOOLS.replace("Call tools as [name(argument=value)]. ", "")] if parser else []),
        *(
            _TOOLS + _CALLS + "".join(parts)
            for parts in product(("", _RESULTS_FROM_USER), ("", _RULES_FROM_USER))
        ),
    ]
    candidates = [own, marked] if parser else []
    for template in [*candidates, *(_REWRITING.replace("PARTS", parts) + marked for parts in extensions)]:
        tokenizer.chat_template = template
        if not (problem := _problem(tokenizer)):
            ours = template not in candidates and _CALLS in template
            tokenizer.response_template = _call_list_parser(tokenizer) if ours else parser
            return
    tokenizer.chat_template = own
    raise InputError(f"the model's chat template {problem}, even when extended; use another model.")


def _problem(tokenizer: PreTrainedTokenizerBase) -> str | None:
    chat = Chat(tokenizer, 3, plain=False)
    if problem := chat.problem():
        return problem
    first, later = (chat.text(sample_episode(moves)) for moves in (0, 2))
    if tool_schemas(3)[0]["function"]["description"] not in first:
        return "drops the tools"
    return None if later.startswith(first) else "rewrites earlier turns"


def _call_list_parser(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    chat, episode = Chat(tokenizer, 3, plain=False), sample_episode(0)
    opener = chat.text(episode).rpartition(conversation(episode, plain=False)[-1]["content"])[2]
    ends = "|".join(
        re.escape(tokenizer.decode([token]))
        for token in dict.fromkeys([*chat.turn_ends()[:1], tokenizer.eos_token_id])
    )
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": opener,
        "fields": {
            "tool_calls": {
                "open_pattern": r"(?=\[\w+\()",
                "close_pattern": rf"(?<=\)\])\s*(?:{ends})",
                "content": "python-call-list",
                "transform_each": True,
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
            },
            "content": {"close_pattern": ends, "content": "text"},
        },
    }
