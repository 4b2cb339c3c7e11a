"""What a saved agent needs so that `generate`, `pipeline`, a server and `SFTTrainer` can use it."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.models import WordLevel
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from agents.rendering.encoding import stop_tokens
from agents.rendering.templates import extend_template
from agents.rendering.vocabulary import COMPACT_TEMPLATE, SPECIAL_IDS, accept_any_text


def _calls(name: str, **arguments: str) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


# A field's arguments have fixed names, and `up` has none. So it is the default, which other words replace.
COMPACT_RESPONSES = {
    "defaults": {"role": "assistant", "tool_calls": _calls("up")},
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open_pattern": r"(?<!\S)(?!up\(\))(?P<name>[^\s(]+)\(?",
            "close": ")",
            "content": "json",
            "content_args": {"allow_non_json": True},
            "transform": _calls("{name}", child="{content}"),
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
    """Where each action is one token, `generate` is then exactly the policy. It stops after one action."""
    tokenizer.chat_template, tokenizer.response_template = COMPACT_TEMPLATE, COMPACT_RESPONSES
    if isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), WordLevel):
        accept_any_text(tokenizer)
    longest = max(map(len, actions))
    others = sorted(set(range(model.config.get_text_config().vocab_size)) - {tokens[0] for tokens in actions})
    _sample_plainly(
        model,
        tokenizer,
        temperature,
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
    extend_template(tokenizer, model.config, arguments=arguments)
    _sample_plainly(
        model,
        tokenizer,
        temperature,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(stop_tokens(model, tokenizer)),
    )


def _sample_plainly(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, temperature: float, **settings: Any
) -> None:
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    special = {name: getattr(tokenizer, name) for name in SPECIAL_IDS}
    model.config.get_text_config().update(special)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=temperature, top_k=0, **special | settings
    )
