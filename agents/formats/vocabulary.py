"""The tokenizer with one token a word, and what lets stock tools play an agent's compact format."""

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tree_tasks.rules import STATUSES
from tree_tasks.text import action_text

PAD, BOS = "<pad>", "<bos>"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

COMPACT_TEMPLATE = """\
{{- bos_token or eos_token -}}
{%- for message in messages if message.role != 'system' -%}
  {%- if message.tool_calls -%}
    {%- set call = message.tool_calls[0].function -%}
    {%- if call.name == 'up' -%}
      {{- ' up()' -}}
    {%- elif call.arguments is mapping -%}
      {{- ' down(' ~ call.arguments.child ~ ')' -}}
    {%- else -%}
      {{- raise_exception('Give the arguments of down as a mapping, such as {"child": 2}.') -}}
    {%- endif -%}
  {%- elif message.content.startswith('error:') -%}
    {{- ' ' ~ message.content.split()[-2:] | join(' ') -}}
  {%- else -%}
    {{- ' ' ~ message.content -}}
  {%- endif -%}
{%- endfor -%}
"""


def keywords(k: int) -> list[str]:
    """The tokens that come before the names, in id order."""
    return [PAD, BOS, *STATUSES, *map(action_text, range(k + 1))]


def build_tokenizer(k: int, name_pool: int, positions: int) -> PreTrainedTokenizerBase:
    """One token a word. There is no unknown token: a word outside the vocabulary is an error."""
    words = [*keywords(k), *(f"n{number}" for number in range(name_pool))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, words.index(BOS))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        pad_token=PAD,
        eos_token=PAD,
        padding_side="left",
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=COMPACT_TEMPLATE,
    )


def policy_generation_config(
    model: PreTrainedModel, actions: list[tuple[int, ...]], temperature: float = 1.0
) -> GenerationConfig:
    """Plain sampling. Where each action is one token, `generate` is then exactly the policy."""
    longest = max(map(len, actions))
    others = sorted(set(range(model.config.get_text_config().vocab_size)) - {tokens[0] for tokens in actions})
    return GenerationConfig(
        do_sample=True,
        temperature=temperature,
        top_k=0,
        max_new_tokens=longest,
        suppress_tokens=others if longest == 1 else None,
        **{name: getattr(model.config.get_text_config(), name) for name in SPECIAL_IDS},
    )
