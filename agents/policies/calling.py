"""An agent in the chat format: it writes each call freely, from its whole vocabulary."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.caching import RowDecoder
from agents.decoding.decoder import Decoder, context_length
from agents.policies.action_trie import IMPOSSIBLE, ActionTrie, Branch, BranchTable
from agents.policies.trained import Recorder, TrainedPolicy
from agents.policies.writing import Writer
from agents.rendering.base import Tokens
from agents.rendering.responses import ReplyReader
from agents.rendering.tool_calls import ChatFormat
from agents.rollouts import Act
from tree_tasks.game.episode import Episode, Move, Outcome, Transcript

OFF_TRIE = -1
"""The branch of a token that does not decide between canonical replies."""
CERTAIN = math.log(0.99)


class CallingPolicy(TrainedPolicy):
    """Every sampled token is a choice, and its option is the token's id. Nothing is forced or masked."""

    format: ChatFormat

    def __init__(
        self, model: PreTrainedModel, format: ChatFormat, *, max_new_tokens: int, **options: Any
    ) -> None:
        super().__init__(model, format, **options)
        reader = ReplyReader(format.tokenizer, model.config, format.interface, tools=True, strict=True)
        self.writer = Writer(
            format.tokenizer, reader, format.ends, max_new_tokens, context_length(model), self.temperature
        )
        self._numbers: dict[tuple[Tokens, Tokens], int] = {}
        self._branches: list[Branch] = []

    def playing(self, transcripts: Sequence[Transcript], decoder: Decoder, recorder: Recorder | None) -> Act:
        chat, episodes = self.format, cast(Sequence[Episode], transcripts)  # Chats never share a context.
        contexts, replies = list(map(chat.opening, episodes)), dict[int, list[int]]()
        canonical: dict[int, Sequence[Tokens]] = {}
        numbers: dict[int, dict[Tokens, int]] = {}

        def guess(row: int, reply: list[int]) -> Sequence[int]:
            return () if isinstance(decoder, RowDecoder) else likely_tokens(canonical[row], reply)

        def record(begun: dict[int, list[int]], tokens: list[int], logits: Tensor, states: Tensor) -> None:
            if not recorder:
                return
            branches = [numbers[row].get(tuple(reply), OFF_TRIE) for row, reply in begun.items()]
            kept = self._kept(logits, torch.tensor(branches), torch.tensor(tokens, device=logits.device))
            read = {row: contexts[row] + reply for row, reply in begun.items()}
            if self.decisions_only:
                certain = (kept[:, 0] > CERTAIN).tolist()
                chosen = [
                    at
                    for at, (row, reply) in enumerate(begun.items())
                    if not (certain[at] and is_syntax(canonical[row], (*reply, tokens[at])))
                ]
                read = {row: ids for at, (row, ids) in enumerate(read.items()) if at in chosen}
                branches, tokens = ([each[at] for at in chosen] for each in (branches, tokens))
                kept, states = kept[chosen], states[chosen]
            recorder.add(read, branches, tokens, kept, states)

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            for row in replies.keys() & live:
                contexts[row] += chat.after(replies[row], episodes[row])
            prompts = {row: contexts[row] for row in live if len(contexts[row]) < self.writer.context}
            canonical.update({row: chat.actions_at(episodes[row]) for row in prompts})
            if recorder:
                numbers.update(self._number_branches({row: canonical[row] for row in prompts}))
            moves, written = self.writer.write(decoder, prompts, episodes, record, guess)
            replies.update(written)
            for row, reply in written.items():
                episode = episodes[row]
                episode.prompt_tokens += len(prompts[row])
                is_canonical = chat.matches_server and tuple(reply) in canonical[row]
                episode.canonical_replies = (episode.canonical_replies or 0) + is_canonical
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act

    def logits(self, states: Tensor, branches: Tensor, options: Tensor) -> Tensor:
        return self._kept(self.model.get_output_embeddings()(states).float(), branches, options)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        return logits[:, 0], logits[:, 1:].log_softmax(-1)

    def describe(self) -> dict[str, Any]:
        acting = {"mode": "generate", "prompt": self.format.name, "temperature": self.temperature}
        return {**self._identity, **acting, "max_new_tokens": self.writer.max_new_tokens}

    def first_prompt(self, episode: Episode) -> str:
        return str(self.format.tokenizer.decode(self.format.opening(episode)))

    def _number_branches(self, canonical: dict[int, Sequence[Tokens]]) -> dict[int, dict[Tokens, int]]:
        """For each row, the number in `table` of the branch at each stem. New branches are added."""
        numbers: dict[int, dict[Tokens, int]] = {row: {} for row in canonical}
        known = len(self._branches)
        for row, replies in canonical.items():
            for branch in ActionTrie(replies).branches:
                key = (tuple(branch.options), tuple(branch.leaves))
                if key not in self._numbers:
                    self._numbers[key] = len(self._branches)
                    self._branches.append(branch)
                numbers[row][tuple(branch.stem)] = self._numbers[key]
        if len(self._branches) > known:
            self.table = BranchTable.of(self._branches, self.format.k + 1)
        return numbers

    def _kept(self, logits: Tensor, branches: Tensor, tokens: Tensor) -> Tensor:
        """Of the whole vocabulary's log-probabilities: the sampled token's, then its branch's options'."""
        options, used = (each.to(logits.device)[branches] for each in (self.table.tokens, self.table.used))
        logits = logits if self.temperature == 1 else logits / self.temperature
        kept = logits.log_softmax(-1).gather(1, torch.cat([tokens[:, None], options], 1))
        return torch.cat([kept[:, :1], kept[:, 1:].masked_fill(~used, IMPOSSIBLE)], 1)


def is_syntax(canonical: Sequence[Tokens], begun: Tokens) -> bool:
    """Whether the last token neither decides between canonical replies, nor is the first after they part.

    That one is chosen on reading the whole move, so later decisions look back to its position.
    """
    before, now, after = (
        sum(each[:length] == begun[:length] for each in canonical)
        for length in (max(len(begun) - 2, 0), len(begun) - 1, len(begun))
    )
    return now == after and (now > 1 or before == now == 1)


def likely_tokens(canonical: Sequence[Tokens], reply: list[int]) -> Sequence[int]:
    """What most canonical replies that begin so have next. Nothing is read after the last token."""
    rests = [each[len(reply) : -1] for each in canonical if list(each[: len(reply)]) == reply]
    guess: list[int] = []
    while following := Counter(rest[len(guess)] for rest in rests if len(rest) > len(guess)):
        ((token, count),) = following.most_common(1)
        if 2 * count <= len(rests):
            break
        rests = [rest for rest in rests if list(rest[len(guess) :][:1]) == [token]]
        guess.append(token)
    return guess
