"""Extending a chat template that drops tools or calls. The model's own template still writes every turn.

Calls are written in tags, which transformers and llama.cpp both parse: `<call> cd <path> src </></call>`.
A word has other tokens after a space than after a quote, and a small model misspells what it must respell.
So a value stands between spaces, and a space follows each line break, opening quote and square bracket
in what the model reads. The templates use only what llama.cpp's Jinja knows.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from agents.rendering.chat_template import ChatTemplate, with_fixed_date
from agents.rendering.responses import response_template
from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.messages import tool_schemas
from tree_tasks.text.prompts import conversation, sample_episode
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

_REWRITES = "rewrites earlier turns"

_TOOLS = """\
  {%- if loop.first and tools -%}
    {%- set listed -%}
      {{- 'Tools:' -}}
      {%- for tool in tools -%}
        {{- '\\n- ' ~ tool.function.name ~ ': ' ~ tool.function.description -}}
        {%- for name, schema in (tool.function.parameters.properties or {}).items() -%}
          {%- set is_plain = schema.type is string and schema | length == (2 if schema.description else 1) -%}
          {%- set kind = schema.type if is_plain else schema | tojson -%}
          {{- ' <' ~ name ~ '> ' ~ kind -}}
          {{- ': ' ~ schema.description if is_plain and schema.description else '' -}}
        {%- endfor -%}
      {%- endfor -%}
    {%- endset -%}
    {%- set parts = [new.content, listed] if new.role == 'system' else [listed, new.content] -%}
    {%- set new.content = parts | join('\\n\\n') -%}
  {%- endif -%}
"""
_CALLS = """\
  {%- if tools and new.role != 'assistant' and new.content is string -%}
    {%- set new.content = ' ' ~ new.content | replace('\\n', '\\n ') | replace('("', '(" ') -%}
    {%- for mark in [' [', ' "', " '", ' `'] -%}
      {%- set new.content = new.content | replace(mark, mark ~ ' ') -%}
    {%- endfor -%}
  {%- endif -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set new.content = new.content ~ '<call> ' ~ call.function.name ~ ' ' -%}
    {%- for name, value in call.function.arguments.items() if value is not none -%}
      {%- set text = value if value is string else value | tojson -%}
      {%- set new.content = new.content ~ '<' ~ name ~ '> ' ~ text ~ ' </>' -%}
    {%- endfor -%}
    {%- set new.content = new.content ~ '</call>' -%}
  {%- endfor -%}
  {%- set new.is_whole = false -%}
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
  {%- if new.content is not string and not new.content | rejectattr('type', 'eq', 'text') | list -%}
    {%- set new.content = new.content | map(attribute='text') | join('\\n') -%}
  {%- endif -%}
  {%- set new.is_whole = message.tool_calls or not loop.first and new.content == message.content -%}
PARTS  {%- set rewritten = {'role': new.role, 'content': new.content} -%}
  {%- set new.chat = new.chat + [message if new.is_whole else rewritten] -%}
{%- endfor -%}
{%- set messages = new.chat -%}
"""
_OWN_OPENING = """\
{%- set prompting = add_generation_prompt -%}
{%- set add_generation_prompt = false -%}
TEMPLATE
{{- OPENING if prompting -}}
"""


def extend_template(
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig | None = None,
    *,
    arguments: Mapping[str, object] | None = None,
) -> None:
    """Make a tokenizer show tools, calls and results, and parse calls. `config` is its model's.

    The template's `arguments` become its defaults, so that stock tools render the prompts of training.
    """
    from trl.chat_template_utils import get_training_chat_template

    if not tokenizer.chat_template:
        raise InputError("format chat needs a model with a chat template, such as an Instruct model.")
    own = tokenizer.get_chat_template(tools=tool_schemas(3))
    parser = response_template(tokenizer, config)
    marked = own
    with suppress(ValueError):  # TRL's version marks the replies for `SFTTrainer`, and only ever grows.
        marked = get_training_chat_template(tokenizer) or own
    defaults = "".join(_default(name, value, own) for name, value in (arguments or {}).items())
    # Calls in a syntax that nothing parses are as good as dropped.
    extensions = [
        *([_TOOLS] if parser else []),
        *(
            _TOOLS + _CALLS + "".join(parts)
            for parts in product(("", _RESULTS_FROM_USER), ("", _RULES_FROM_USER))
        ),
    ]
    candidates = [own, marked] if parser else []
    for template in [*candidates, *(_REWRITING.replace("PARTS", parts) + marked for parts in extensions)]:
        tokenizer.chat_template = with_fixed_date(
            template if template.startswith(defaults) else defaults + template
        )
        if (problem := _problem(tokenizer)) == _REWRITES and _leave_thought_to_model(tokenizer):
            problem = _problem(tokenizer)
        if not problem:
            ours = template not in candidates and _CALLS in template
            tokenizer.response_template = _call_parser(tokenizer) if ours else parser
            if ours and "tool_calls" in own:
                warn("the chat template's own calls cannot be read back, so the agent writes tags.")
            return
    tokenizer.chat_template = own
    raise InputError(f"the model's chat template {problem}, even when extended; use another model.")


def _default(name: str, value: object, template: str) -> str:
    if not name.isidentifier() or name not in template:
        warn(f"the chat template does not use {name}.")
        return ""
    return f"{{%- set {name} = {name} if {name} is defined else {value!r} -%}}"


def _leave_thought_to_model(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some prompts open a thought that the history then drops. Without it, a chat only ever grows."""
    chat = ChatTemplate(tokenizer, plain=False)
    episode = sample_episode(0)
    history = chat.apply(conversation(episode, plain=False), episode.rules, prompt=False)
    opening = chat.text(episode).removeprefix(history)
    thought = None if THOUGHT_END.search(opening) else THOUGHT_START.search(opening)
    if thought:
        wrapper = _OWN_OPENING.replace("OPENING", repr(opening[: thought.start()]))
        tokenizer.chat_template = wrapper.replace("TEMPLATE", tokenizer.chat_template)
    return bool(thought)


def _problem(tokenizer: PreTrainedTokenizerBase) -> str | None:
    chat = ChatTemplate(tokenizer, plain=False)
    if problem := chat.problem():
        return problem
    first, later = (chat.text(sample_episode(moves)) for moves in (0, 2))
    if tool_schemas(3)[0]["function"]["description"] not in first:
        return "drops the tools"
    if chat.json_arguments:
        return "takes arguments only as text"
    if not later.startswith(first):
        return _REWRITES
    # Training renders each turn alone, as if it were the first. DeepSeek's templates count the results.
    head, whole = (conversation(sample_episode(moves), plain=False) for moves in (0, 2))
    second = chat.apply([*head, *whole[-2:]], sample_episode().rules).removeprefix(first)
    return None if later.endswith(second) else "writes later turns otherwise than the first"


def _call_parser(tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    """As on a server, a reply is one call with nothing but a thought before it."""
    chat = ChatTemplate(tokenizer, plain=False)
    episode = sample_episode(0)
    lead = chat.text(sample_episode(1)).removeprefix(chat.text(episode)).partition("<call>")[0]
    opener = chat.text(episode).rpartition(conversation(episode, plain=False)[-1]["content"])[2]
    ends = "|".join(
        re.escape(tokenizer.decode([token]))
        for token in dict.fromkeys([*chat.turn_ends()[:1], tokenizer.eos_token_id])
    )
    start = rf"(?:\A{re.escape(lead)}|(?<=</think>)\s*)"
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": opener,
        "fields": {
            "tool_calls": {
                "open_pattern": start + r"<call> (?P<name>\w+) ",
                "close_pattern": rf"</call>\s*(?:{ends})",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<(?P<key>\w+)> (?P<value>.*?) </>"},
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {"close_pattern": ends, "content": "text"},
        },
    }
