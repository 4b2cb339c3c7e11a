"""The chat format of a trained agent: its own replies, as sampled, with each tool result appended.

Rendering the chat again could change earlier tokens, and the model would train on what it never wrote.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from agents.formats.chat import Chat
from agents.formats.encoding import Span, opening_spans
from tree_tasks.errors import InputError
from tree_tasks.rules import UP, Episode, Observation
from tree_tasks.tasks import Task
from tree_tasks.text.messages import action_text, result_text, turn_messages
from tree_tasks.text.prompts import sample_episode


class ChatFormat(Chat):
    """A reply is canonical if it is, token for token, what the template writes for its call."""

    name = "chat"

    def __init__(self, tokenizer: Any, k: int, ends: Collection[int]) -> None:
        super().__init__(tokenizer, k, plain=False)
        self.name, self.tokenizer, self.k, self.ends = ChatFormat.name, tokenizer, k, ends
        self._head = self._messages(sample_episode(0))
        self._turn = lru_cache(maxsize=1 << 12)(self._split_turn)
        self.actions = [self._turn(action, "open")[0] for action in range(k + 1)]
        game = sample_episode()
        game.step(UP)
        self.matches_server = self.transcript(game)() == super().transcript(game)()
        """Whether a chat of canonical replies, rendered whole, gives our tokens."""

    def opening(self, episode: Episode, seen: Observation | None = None) -> list[int]:
        """The rules, the tools and the first observation."""
        rules, first = self._messages(episode)[:2]
        first |= {"content": self._encoder.literal(str(seen))} if seen else {}
        return self._encoder.encode(self._render([rules, first]))

    def result(self, action: int | None, text: str) -> tuple[int, ...]:
        """All that lies between a reply and the next."""
        return self._turn(action, text)[1]

    def after(self, reply: Sequence[int], episode: Episode, number: int = -1) -> list[int]:
        """That step's reply, ended if it was cut off, and its result."""
        ending = () if reply[-1] in self.ends else self.actions[UP][-1:]
        return [
            *reply,
            *ending,
            *self.result(episode.steps[number].move.action, result_text(episode, number)),
        ]

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        """As if every reply had been canonical."""

        def so_far() -> list[int]:
            ids = self.opening(episode)
            for number, step in enumerate(episode.steps):
                action = step.move.action
                reply = self._turn(None, "")[0] if action is None else self.actions[action]
                ids += self.after(reply, episode, number)
            return ids

        return so_far

    def spans(self, episode: Episode, seen: Sequence[Observation], actions: Sequence[int]) -> list[Span]:
        """The transcript of a game like `episode`, had it shown this and taken these actions."""
        before, *rest = self._labelled(self.opening(episode, seen[0]), seen[0], 0)
        spans = [*opening_spans(before.tokens), *rest]
        for turn, (action, then) in enumerate(zip(actions, seen[1:], strict=True)):
            spans.append(Span("move", turn, action_text(action), self.actions[action]))
            spans += self._labelled(self.result(action, str(then)), then, turn + 1)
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

    def check(self, task: Task) -> None:
        task.require_k(self.k)

    def longest_game(self, episode: Episode, pool: int | None) -> int:
        """In tokens, if every reply is canonical. `pool` is given where names are drawn anew."""
        task = episode.task
        seen = max((str(episode.observe(node)) for node in range(len(task.names))), key=len)
        turn = max(map(len, self.actions)) + len(self.result(1, f"dead_end n{pool - 1}" if pool else seen))
        return len(self.opening(episode)) + turn * (
            2 * (len(task.names) - 1) - len(task.path_to(task.goal)) + 1
        )

    def _split_turn(self, action: int | None, result: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        before = self._render(self._head)
        whole = self._render(
            [*self._head, *turn_messages(0, action, "?" * (action is None), self._encoder.literal(result))]
        )
        if not whole.startswith(before):
            raise InputError("the chat template rewrites earlier turns, so a game cannot grow at its end.")
        ids = self._encoder.after(before, whole[len(before) :])
        end = next((index + 1 for index, token in enumerate(ids) if token in self.ends), None)
        if end is None:
            raise InputError("the model does not stop where its chat template ends a turn; use a chat model.")
        return tuple(ids[:end]), tuple(ids[end:])
