"""Text as token ids, where some of the text must never become a control token."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

_CUT = "\U0010fffd"
"""A private character that marks where encoding starts anew. It is never encoded itself."""


class Span(NamedTuple):
    """A labelled run of a transcript's tokens. Turn t holds an observation, and the move made after it."""

    kind: str
    """`start` (the first token), `rules`, `template`, `status`, `name`, `move` or `transition`."""
    turn: int
    text: str
    tokens: tuple[int, ...]

    def holds(self, kind: str, turns: Sequence[int]) -> bool:
        """A transition holds its turn's observation, and the move that led there or else the start."""
        if self.kind != "transition":
            return self.kind == kind and self.turn in turns
        if kind in ("status", "name"):
            return self.turn in turns
        return kind == ("move" if self.turn else "start") and self.turn - 1 in turns


def opening_spans(tokens: Sequence[int]) -> list[Span]:
    return [Span("start", -1, "[start]", tuple(tokens[:1])), Span("rules", -1, "[rules]", tuple(tokens[1:]))]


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
        whole, alone = self.encode(lead + text), self._plain(lead)
        return whole[len(alone) :] if whole[: len(alone)] == alone else self.encode(text)

    def continuations(self, prompt: str, texts: Sequence[str]) -> list[tuple[int, ...]]:
        """Each text's tokens as they are split after the prompt, from where any of them changes it."""
        wholes = [self.encode(prompt + text) for text in texts]
        shared = len(commonprefix([self.encode(prompt), *wholes]))  # noqa: RUF071 - these are no paths
        return [tuple(whole[shared:]) for whole in wholes]

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def start_of_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [] if start is None else [start]


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
