"""Text as token ids, where some of the text must never become a control token."""

import re
from collections.abc import Sequence
from os.path import commonprefix

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.rendering.base import Calls

_CUT = "\U0010fffd"
"""A private character that marks where encoding starts anew. It is never encoded itself."""


class Encoder:
    """`split_special_tokens` cannot do this: it spares `<think>` and the like, and ruins a template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self.controls: dict[int, str] = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()[1:] and (token.special or token.content[0] in "<[◁")
        }
        self._before_control = re.compile(
            f"(?=(?:{'|'.join(map(re.escape, self.controls.values())) or '(?!)'}))(.)", re.DOTALL
        )

    def literal(self, text: str) -> str:
        """The text, marked so that `encode` spells any control token in it as ordinary characters."""
        return self._before_control.sub(rf"\1{_CUT}", text)

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(_CUT)
        return self._plain(first) + [token for part in others for token in self.after("\n", part)]

    def after(self, lead: str, text: str) -> list[int]:
        """SentencePiece spells a word differently at the start of a text, so something goes before it."""
        whole = self.encode(lead + text)
        alone = self._plain(lead)
        return whole[len(alone) :] if whole[: len(alone)] == alone else self.encode(text)

    def continuations(self, prompt: str, texts: Sequence[str]) -> Calls:
        """Each text's tokens as they are split after the prompt, from where any of them changes it."""
        wholes = [self.encode(prompt + text) for text in texts]
        shared = len(commonprefix([self.encode(prompt), *wholes]))  # noqa: RUF071 - these are no paths
        return tuple(tuple(whole[shared:]) for whole in wholes)

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def start_of_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [] if start is None else [start]


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
