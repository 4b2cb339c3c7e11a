"""What a saved agent needs so that `generate`, `pipeline`, a server and `SFTTrainer` can use it.

That is a chat template, a response template that reads its calls back, and settings for sampling.

A chat template that drops tools or calls is extended, and the model's own template still writes every turn.
Calls then stand in tags, which transformers and llama.cpp both parse: `<call> cd <path> src </></call>`.
A word has other tokens after a space than after a quote, and a small model misspells what it must respell.
So a value stands between spaces, and a space follows each line break, opening quote and square bracket
in what the model reads. The templates use only what llama.cpp's Jinja knows.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product

from tokenizers.models import WordLevel
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from agents.rendering.encoding import ChatTemplate, response_template, stop_tokens, with_fixed_date
from agents.rendering.words import COMPACT_TEMPLATE, SPECIAL_IDS, accept_any_text
from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.prompts import conversation, sample_episode, tool_schemas
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

_REWRITES = "rewrites earlier turns"

# The pieces of an extension. `_REWRITING` goes before the model's template, with some of the first four
# in the place of PARTS. `GRPOTrainer` renders a tool's result without the tools, so `_CALLS` looks at both.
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
  {%- if (tools or message.role == 'tool') and new.role != 'assistant' and new.content is string -%}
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


def _tool_calls(name: str, **arguments: str) -> list[JsonObject]:
    """Return the `tool_calls` of a message that makes this one call."""
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


# A field's arguments have fixed names, and `up` has none. So it is the default, which other words replace.
COMPACT_RESPONSES = {
    "defaults": {"role": "assistant", "tool_calls": _tool_calls("up")},
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open_pattern": r"(?<!\S)(?!up\(\))(?P<name>[^\s(]+)\(?",
            "close": ")",
            "content": "json",
            "content_args": {"allow_non_json": True},
            "transform": _tool_calls("{name}", child="{content}"),
        },
        "content": {"content": "text"},
    },
}


def equip_compact(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    actions: Sequence[Sequence[int]],
    temperature: float = 1.0,
) -> None:
    """Set the tokenizer's chat and response templates, and the model's sampling, for the compact format.

    `actions` has the tokens of each call. `generate` then stops after one action. Where each action is one
    token, it is exactly the policy.
    """
    tokenizer.chat_template = COMPACT_TEMPLATE
    tokenizer.response_template = COMPACT_RESPONSES
    if hasattr(tokenizer, "backend_tokenizer") and isinstance(tokenizer.backend_tokenizer.model, WordLevel):
        accept_any_text(tokenizer)
    longest = max(map(len, actions))
    others = sorted(set(range(model.config.get_text_config().vocab_size)) - {tokens[0] for tokens in actions})
    _set_generation_config(
        model,
        tokenizer,
        temperature=temperature,
        max_new_tokens=longest,
        eos_token_id=sorted({tokens[-1] for tokens in actions}),
        suppress_tokens=others if longest == 1 else None,
    )


def equip_chat(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    temperature: float,
    max_new_tokens: int,
    arguments: Mapping[str, object] | None = None,
) -> None:
    """Extend the tokenizer's chat template for tool calls, and set how `generate` samples and stops.

    `arguments` become the template's defaults. A template that cannot be extended raises `InputError`.
    """
    extend_template(tokenizer, model.config, arguments=arguments)
    ends = sorted(stop_tokens(model, tokenizer))
    _set_generation_config(
        model, tokenizer, temperature=temperature, max_new_tokens=max_new_tokens, eos_token_id=ends
    )


def _set_generation_config(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, **settings: object
) -> None:
    """Replace the model's generation config with one that samples with these settings and no top-k.

    The tokenizer pads with its end token if the model knows no other, and its special ids go into the model's
    config.
    """
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    special = {name: getattr(tokenizer, name) for name in SPECIAL_IDS}
    model.config.get_text_config().update(special)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, **special | settings)


def extend_template(
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig | None = None,
    *,
    arguments: Mapping[str, object] | None = None,
) -> None:
    """Change a tokenizer's templates in place, minimally, to show tools, calls and results and parse calls.

    `config` is its model's, and `arguments` become the chat template's defaults. Raise `InputError` if it has
    no chat template, or if no extension of it suits training.
    """
    from trl.chat_template_utils import get_training_chat_template

    if not tokenizer.chat_template:
        raise InputError("format chat needs a model with a chat template, such as an Instruct model.")
    own = tokenizer.get_chat_template(tools=tool_schemas(3))
    # An agent of release 0.1 has an extension that writes a result otherwise when it is given no tools.
    own = own.replace("if tools and new.role", "if (tools or message.role == 'tool') and new.role")
    parser = response_template(tokenizer, config)
    marked = own
    with suppress(ValueError):  # TRL's version marks the replies for `SFTTrainer`, and only ever grows.
        marked = get_training_chat_template(tokenizer) or own
    defaults = "".join(_default_argument(name, value, own) for name, value in (arguments or {}).items())

    # TRL's version comes first, since its trainers would swap it in, and then the least change.
    # Calls in a syntax that nothing parses are as good as dropped.
    with_own_calls = [marked, own, _REWRITING.replace("PARTS", _TOOLS) + marked] if parser else []
    with_tags = [
        _REWRITING.replace("PARTS", _TOOLS + _CALLS + results + rules) + marked
        for results, rules in product(("", _RESULTS_FROM_USER), ("", _RULES_FROM_USER))
    ]
    for template in with_own_calls + with_tags:
        tokenizer.chat_template = with_fixed_date(defaults + template.removeprefix(defaults))
        problem = _training_problem(tokenizer)
        if problem == _REWRITES and _leave_thought_to_model(tokenizer):
            problem = _training_problem(tokenizer)
        if not problem:
            tokenizer.response_template = _tag_parser(tokenizer) if template in with_tags else parser
            return
    tokenizer.chat_template = own
    raise InputError(f"the model's chat template {problem}, even when extended; use another model.")


def _default_argument(name: str, value: object, template: str) -> str:
    """Return Jinja that sets this default for a template's argument, or "" and a warning if it is unused."""
    if not name.isidentifier() or name not in template:
        warn(f"the chat template does not use {name}.")
        return ""
    return f"{{%- set {name} = {name} if {name} is defined else {value!r} -%}}"


def _leave_thought_to_model(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Change the chat template so that its prompt leaves no thought open, and return whether it was changed.

    The history drops such a thought. Without it, a chat only ever grows at its end.
    """
    chat = ChatTemplate(tokenizer)
    episode = sample_episode(0)
    history = chat.apply(conversation(episode, plain=False), episode.rules, prompt=False)
    opening = chat.text(episode).removeprefix(history)
    thought = THOUGHT_START.search(opening)
    if not thought or THOUGHT_END.search(opening):
        return False
    wrapper = _OWN_OPENING.replace("OPENING", repr(opening[: thought.start()]))
    tokenizer.chat_template = wrapper.replace("TEMPLATE", tokenizer.chat_template)
    return True


def _training_problem(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return why an agent cannot be trained with the tokenizer's chat template, or None if it can."""
    chat = ChatTemplate(tokenizer)
    if problem := chat.problem():
        return problem
    start, played = sample_episode(0), sample_episode(2)
    first, later = chat.text(start), chat.text(played)
    if tool_schemas(3)[0]["function"]["description"] not in first:
        return "drops the tools"
    if chat.json_arguments:
        return "takes arguments only as text"
    if not later.startswith(first):
        return _REWRITES
    # Training renders each turn alone, as if it were the first. DeepSeek's templates count the results.
    messages = conversation(start, plain=False) + conversation(played, plain=False)[-2:]
    second = chat.apply(messages, played.rules).removeprefix(first)
    return None if later.endswith(second) else "writes later turns otherwise than the first"


def _tag_parser(tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    """Return a response template that reads the calls which an extended template writes in tags.

    As on a server, a reply is one call with nothing but a thought before it.
    """
    chat = ChatTemplate(tokenizer)
    episode = sample_episode(0)
    prompt = chat.text(episode)
    lead = chat.text(sample_episode(1)).removeprefix(prompt).partition("<call>")[0]
    opener = prompt.rpartition(conversation(episode, plain=False)[-1]["content"])[2]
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
