"""Which chats a phase of the warm-up has in each step: their lengths, trees, names and queries."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from agents.rendering.tool_calls import ChatFormat
from training.config import PPOConfig
from training.pretrain.walks import Lesson, lesson
from training.tasks import drawn_interface_of
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.varied import VARIED
from tree_tasks.interfaces.vocabulary import distinct_names, is_held_out, one_of, phrase, words
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.find import FindTasks


class Group(NamedTuple):
    """Chats of one length, in tokens after the opening. Each group of a step counts the same."""

    length: int
    chats: int


ON_SYNTAX = (Group(1, 2), Group(60, 2), Group(100, 1), Group(250, 1))
"""Most are short: a first call has no earlier one to copy."""
FIRST_LENGTHS, LATER_LENGTHS = (350, 500, 700), (700, 1300, 2200, 3800)
"""Of the long chats on recall. Each of the first has a tenth of the steps, and the later ones take turns."""
OPENING, SHORT, TOKENS_A_SHORT_CHAT = 300, 130, 750
DEEP_FROM = 1000
"""Chats of this length have trees of depth 3, if a stage has."""


@dataclass
class Syllabus:
    chat: ChatFormat
    interfaces: Sequence[Interface]
    args: PPOConfig
    steps: int
    recall_tokens: int = 0
    """About so many are in a step's long chats. With 0, the phase teaches syntax alone."""

    @property
    def phase(self) -> str:
        return "recall" if self.recall_tokens else "syntax"

    def groups(self, step: int) -> Sequence[Group]:
        if not (tokens := self.recall_tokens):
            return ON_SYNTAX
        tenth, later = 10 * step // self.steps, LATER_LENGTHS[step % len(LATER_LENGTHS)]
        length = FIRST_LENGTHS[tenth] if tenth < len(FIRST_LENGTHS) else later
        long = Group(min(length, tokens), max(tokens // (OPENING + length), 1))
        return long, Group(min(SHORT, tokens - 1), max(tokens // TOKENS_A_SHORT_CHAT, 1))

    def lesson(self, step: int, length: int, number: int = 0) -> Lesson:
        stream = Stream(self.phase, self.args.seed, step, length, number)
        trained = [trees for stage in self.args.mixtures for trees in stage.trees]
        may_ask = self.recall_tokens and any(trees.shape == FIND for trees in trained)
        asks = may_ask and stream.random() < (0.85 if length <= SHORT else 0.2)
        if asks and stream.random() < 0.75:
            task = FindTasks(tiers=["cut1", "cut2"][length > SHORT :], split="train").draw(
                self.args.seed, stream.below(2**31)
            )
        else:
            task = self._tree(
                3 if length >= DEEP_FROM and max(each.depth for each in trained) > 2 else 2, stream
            )
            task = self._described(self._renamed(task, stream), stream) if asks else task
        interface = drawn_interface_of(task, self.interfaces, self.args.interface_shares, stream)
        if interface is VARIED and not task.query and stream.random() < 0.7:
            task = self._renamed(task, stream)
        return lesson(self.chat, task, interface, length, stream, recall=bool(self.recall_tokens))

    def _tree(self, depth: int, stream: Stream) -> Task:
        k = max(self.args.k + (-1, 0, 1, 3)[stream.weighted((0.2, 0.6, 0.15, 0.05))], 2)
        pool = max(self.args.name_pool, (k + 1) ** depth)
        branching = one_of(stream, (0.2, 0.5, 0.9))
        trees = TaskFamily(depth, k, "full", branch_probability=branching, name_pool=pool)
        return trees.task(self.args.seed, stream.below(2**31), "train")

    def _renamed(self, task: Task, stream: Stream) -> Task:
        return replace(task, names=tuple(distinct_names(len(task.names), stream, pool=self._words)))

    def _described(self, task: Task, stream: Stream) -> Task:
        """With a query that has some words of each name on the way to the goal, among others."""
        parts = [phrase(self._words, stream, 4) for _ in range(1 + stream.below(2))]
        for node in task.path_to(task.goal)[1:]:
            found = re.findall(r"[^\W_]+", task.names[node].lower())
            parts += [word for word in found if len(found) == 1 or stream.random() < 0.6]
        return task.with_goal(
            task.goal, " ".join(parts[at] for at in stream.distinct(len(parts), len(parts)))
        )

    @cached_property
    def _words(self) -> list[str]:
        """The tokenizer's own too. A listing spells a word with a space before it, and a call without."""
        tokenizer = self.chat.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        own = {text.strip() for text in texts if re.fullmatch(" ?[a-z]{4,}", text)}
        return sorted({word for word in own if not is_held_out(word)}.union(words()))
