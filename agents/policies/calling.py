"""An agent in the chat format: it writes each call freely, from its whole vocabulary."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.caching import RowDecoder
from agents.decoding.decoder import Decoder, context_length
from agents.policies.action_trie import Branch
from agents.policies.trained import Recorder, TrainedPolicy
from agents.policies.writing import Begun, Writer
from agents.rendering.base import Calls, Tokens
from agents.rendering.responses import ReplyReader
from agents.rendering.tool_calls import ChatFormat
from agents.rollouts import Act, Description
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.game.transcript import Playable
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.updown import UPDOWN

OFF_TRIE = -1
"""The branch of a token in a reply that can no longer be canonical."""
CERTAIN = math.log(0.99)


class CallingPolicy(TrainedPolicy):
    """Every sampled token is a choice, and its option is the token's id. Nothing is forced or masked."""

    format: ChatFormat

    def __init__(
        self,
        model: PreTrainedModel,
        format: ChatFormat,
        *,
        max_new_tokens: int,
        interface: Interface = UPDOWN,
        temperature: float = 1.0,
        identity: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(model, format, interface=interface, temperature=temperature, identity=identity)
        reader = ReplyReader(format.tokenizer, model.config, tools=True, strict=True)
        context = context_length(model)
        self.writer = Writer(format.tokenizer, reader, format.ends, max_new_tokens, context, temperature)

    def playing(self, transcripts: Sequence[Playable], decoder: Decoder, recorder: Recorder | None) -> Act:
        chat, episodes = self.format, cast(Sequence[Episode], transcripts)  # Chats never share a context.
        renderings = list(map(chat.render, episodes))
        numbers: dict[int, dict[Tokens, int]] = {}

        def guess(row: int, reply: list[int]) -> Sequence[int]:
            return () if isinstance(decoder, RowDecoder) else likely_tokens(renderings[row].calls, reply)

        def record(begun: Begun, tokens: list[int], logits: Tensor, states: Tensor) -> None:
            branches = [numbers[row].get(tuple(reply), OFF_TRIE) for row, reply in begun]
            kept = self._kept(logits, torch.tensor(branches), torch.tensor(tokens, device=logits.device))
            if self.decisions_only:
                certain = (kept[:, 0] > CERTAIN).tolist()
                chosen = [
                    at
                    for at, (row, reply) in enumerate(begun)
                    if not (certain[at] and is_syntax(renderings[row].calls, (*reply, tokens[at])))
                ]
                begun = [begun[at] for at in chosen]
                branches, tokens = ([each[at] for at in chosen] for each in (branches, tokens))
                kept, states = kept[chosen], states[chosen]
            read = [(row, renderings[row].ids + reply) for row, reply in begun]
            cast(Recorder, recorder).add(read, branches, tokens, kept, states)

        @torch.no_grad()
        def act(live: list[int]) -> list[Move]:
            prompts = {row: ids for row in live if len(ids := renderings[row].ids) < self.writer.context}
            if recorder:
                numbers.update({row: self._branch_numbers(renderings[row].calls) for row in prompts})
            moves, written = self.writer.write(
                decoder, prompts, episodes, record if recorder else None, guess
            )

            for row, reply in written.items():
                episode = episodes[row]
                renderings[row].wrote(chat.ended(reply))
                episode.prompt_tokens += len(prompts[row])
                is_canonical = chat.matches_server and tuple(reply) in renderings[row].calls
                episode.canonical_replies = (episode.canonical_replies or 0) + is_canonical
            return [moves.get(row, Move(None, Outcome.CONTEXT_FULL)) for row in live]

        return act

    def logits(self, states: Tensor, branches: Tensor, options: Tensor) -> Tensor:
        return self._kept(self.model.get_output_embeddings()(states).float(), branches, options)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        return logits[:, 0], logits[:, 1:].log_softmax(-1)

    def well_formed(self, logits: Tensor) -> Tensor:
        return logits[:, 1:].logsumexp(-1)

    def describe(self) -> Description:
        acting = {"mode": "generate", "prompt": self.format.name, "temperature": self.temperature}
        return {**self._identity, **acting, "max_new_tokens": self.writer.max_new_tokens}

    def first_prompt(self, episode: Episode) -> str:
        return str(self.format.tokenizer.decode(self.format.render(episode.default_to(self.interface)).ids))

    def _branch_numbers(self, calls: Calls) -> dict[Tokens, int]:
        """By the tokens that come before each. Where calls do not part, a branch has one option."""
        trie, numbers = self.table.trie_of(calls)
        found = {tuple(branch.stem): number for branch, number in zip(trie.branches, numbers, strict=True)}
        for call in calls:
            for length, token in enumerate(call):
                if call[:length] not in found:
                    found[call[:length]] = self.table.number_of(Branch([], [token], [], [1]))
        return found

    def _kept(self, logits: Tensor, branches: Tensor, tokens: Tensor) -> Tensor:
        """Of the whole vocabulary's log-probabilities: the sampled token's, then its branch's options'."""
        log_probs = (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)
        return torch.cat([log_probs.gather(1, tokens[:, None]), self.table.options(log_probs, branches)], 1)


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
