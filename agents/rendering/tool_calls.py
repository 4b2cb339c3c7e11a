"""The chat format of a trained agent: its own replies, as sampled, with each tool result appended.

Rendering the chat again could change earlier tokens, and the model would train on what it never wrote.
"""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Tokens, TrainedFormat
from agents.rendering.chat import Chat
from agents.rendering.encoding import Span, opening_spans
from tree_tasks.errors import InputError
from tree_tasks.game.episode import UP, Episode, Observation
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces import UPDOWN, Call, Interface, View, require_fixed
from tree_tasks.text.messages import call_at, result_text, turn_messages
from tree_tasks.text.prompts import Briefing, sample_episode


class ChatFormat(Chat, TrainedFormat):
    """A reply is canonical if it is, token for token, what the template writes for its call."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, k: int, ends: Collection[int], interface: Interface = UPDOWN
    ) -> None:
        super().__init__(tokenizer, k, plain=False, briefing=Briefing(interface))
        self.name, self.ends = "chat", ends
        self._head = self._messages(sample_episode(0))
        self._turn = lru_cache(maxsize=1 << 12)(self._split_turn)
        episode = sample_episode()
        episode.step(UP)
        self.matches_server = self.transcript(episode)() == super().transcript(episode)()
        """Whether a chat of canonical replies, rendered whole, gives our tokens."""

    @cached_property
    def actions(self) -> list[Tokens]:
        return list(map(self.reply, require_fixed(self.interface, self.k, "the analysis")))

    def actions_at(self, episode: Episode) -> list[Tokens]:
        return list(map(self.reply, self.interface.calls(View.of(episode))))

    def opening(self, episode: Episode, seen: str | None = None) -> list[int]:
        """The rules, the tools and the first observation, or `seen` in its place."""
        rules, first = self._messages(episode)[:2]
        if seen:
            first["content"] = self._encoder.literal(seen)
        return self._encoder.encode(self._render([rules, first], tools=self.interface.tools(episode.task.k)))

    def check(self, task: Task) -> None:
        """The rules and the tools say what k is, so any tree can be shown."""

    def reply(self, call: Call | None) -> Tokens:
        """The canonical reply that makes this call, with the token that ends it."""
        return self._turn(json.dumps(call), "open")[0]

    def result(self, call: Call | None, text: str) -> Tokens:
        """All that lies between a reply and the next."""
        return self._turn(json.dumps(call), text)[1]

    def after(self, reply: Sequence[int], episode: Episode, turn: int = -1) -> list[int]:
        """That turn's reply, ended if it was cut off, and its result."""
        ending = (
            () if reply[-1] in self.ends else self.reply(self.interface.call(UP, View.sample(self.k)))[-1:]
        )
        call, text = call_at(episode, turn, self.interface), result_text(episode, turn, self.interface)
        return [*reply, *ending, *self.result(call, text)]

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        """As if every reply had been canonical."""

        def so_far() -> list[int]:
            ids = self.opening(episode)
            for turn in range(len(episode.steps)):
                ids += self.after(self.reply(call_at(episode, turn, self.interface)), episode, turn)
            return ids

        return so_far

    def spans(self, episode: Episode, seen: Sequence[Observation], actions: Sequence[int]) -> list[Span]:
        calls = self.interface.calls(View.sample(self.k))
        before, *rest = self._labelled(self.opening(episode, str(seen[0])), seen[0], 0)
        spans = [*opening_spans(before.tokens), *rest]
        for turn, (action, then) in enumerate(zip(actions, seen[1:], strict=True)):
            spans.append(Span("move", turn, str(calls[action]), self.actions[action]))
            spans += self._labelled(self.result(calls[action], str(then)), then, turn + 1)
        return spans

    def _labelled(self, ids: Sequence[int], seen: Observation, turn: int) -> list[Span]:
        decode = self.tokenizer.decode
        start = next(at for at in reversed(range(len(ids))) if str(seen) in decode(ids[at:]))
        middle, end = (
            next(at for at in range(start + 1, len(ids) + 1) if text in decode(ids[start:at]))
            for text in (seen.status, str(seen))
        )
        parts = [("template", "…"), ("status", seen.status), ("name", seen.name), ("template", "…")]
        cuts = pairwise([0, start, middle, end, len(ids)])
        return [
            Span(kind, turn, text, tuple(ids[a:b])) for (kind, text), (a, b) in zip(parts, cuts, strict=True)
        ]

    def longest_game(self, episode: Episode, pool: int | None) -> int:
        """If every reply is canonical."""
        task, nodes = episode.task, range(len(episode.task.names))
        if pool:  # No drawn names are longer than these.
            task = replace(task, names=tuple(f"n{pool - 1 - node}" for node in nodes))
        widest = type(episode)(task)
        views = [View.at(task, node, widest.observe(node)) for node in nodes]
        call = max(
            (call for view in views for call in self.interface.calls(view)), key=lambda call: len(str(call))
        )
        turn = len(self.reply(call)) + len(self.result(call, max(map(self.interface.show, views), key=len)))
        most_moves = 2 * (len(nodes) - 1) - (len(task.path_to(task.goal)) - 1)
        return len(self.opening(episode)) + turn * most_moves

    def _split_turn(self, call_as_json: str, result: str) -> tuple[Tokens, Tokens]:
        call = Call(*parts) if (parts := json.loads(call_as_json)) else None
        turn = turn_messages(0, call, "" if call else "?", result)
        before, whole = self._render(self._head), self._render([*self._head, *map(self._literal, turn)])
        if not whole.startswith(before):
            raise InputError("the chat template rewrites earlier turns, so a game cannot grow at its end.")
        ids = self._encoder.after(before, whole[len(before) :])
        end = next((index + 1 for index, token in enumerate(ids) if token in self.ends), None)
        if end is None:
            raise InputError("the model does not stop where its chat template ends a turn; use a chat model.")
        return tuple(ids[:end]), tuple(ids[end:])
