"""The tokenizer with one token a word. Its words are those of the default interface."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tree_tasks.game.moves import STATUSES
from tree_tasks.interfaces import UPDOWN, View

PAD, BOS = "<pad>", "<bos>"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

COMPACT_TEMPLATE = """\
{{- bos_token or eos_token -}}
{%- for message in messages if message.role != 'system' -%}
  {%- if message.tool_calls -%}
    {%- set call = message.tool_calls[0].function -%}
    {%- if call.name != 'up' and call.arguments is not mapping -%}
      {{- raise_exception('Give the arguments of down as a mapping, such as {"child": 2}.') -}}
    {%- endif -%}
    {%- generation -%}
      {{- ' up()' if call.name == 'up' else ' down(' ~ call.arguments.child ~ ')' -}}
    {%- endgeneration -%}
  {%- elif message.role == 'assistant' -%}
    {%- generation -%}{{- ' ' ~ message.content -}}{%- endgeneration -%}
  {%- elif message.content.startswith('error:') -%}
    {{- ' ' ~ message.content.split()[-2:] | join(' ') -}}
  {%- else -%}
    {{- ' ' ~ message.content -}}
  {%- endif -%}
{%- endfor -%}
"""


def keywords(k: int) -> list[str]:
    """The tokens that come before the names, in id order."""
    return [PAD, BOS, *STATUSES, *map(str, UPDOWN.calls(View(k)))]


def build_tokenizer(k: int, name_pool: int, positions: int) -> PreTrainedTokenizerBase:
    """One token a word."""
    words = [*keywords(k), *(f"n{number}" for number in range(name_pool))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, words.index(BOS))]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        pad_token=PAD,
        eos_token=PAD,
        padding_side="left",
        model_max_length=positions,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=COMPACT_TEMPLATE,
    )
    accept_any_text(tokenizer)
    return tokenizer


def accept_any_text(tokenizer: PreTrainedTokenizerBase) -> None:
    """For stock tools, an unknown word reads as padding. `CompactFormat` still refuses it.

    A text that begins with an action is decoded after a space, since `pipeline` joins it to the prompt.
    """
    backend = tokenizer.backend_tokenizer
    backend.model.unk_token = tokenizer.unk_token = tokenizer.unk_token or tokenizer.pad_token
    spaced, first = Regex(r"^(?=.)"), Regex(r"^ (?!up\(|down\()")
    backend.decoder = decoders.Sequence(
        [decoders.Replace(spaced, " "), decoders.Fuse(), decoders.Replace(first, "")]
    )
