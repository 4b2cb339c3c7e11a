"""Which chats each step of the warm-up trains on, and how they are collated into tensors."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agents.rendering.text import ChatFormat
from training.chat_warmup.examples import (
    AttentionPattern,
    Gates,
    ProbedFact,
    Steering,
    WarmUpExample,
    walk_example,
)
from training.config import PPOConfig
from training.tasks import draw_interface
from tree_tasks import Interface, Stream, Task, TaskFamily
from tree_tasks.interfaces.varied import VARIED
from tree_tasks.interfaces.vocabulary import distinct_names, is_held_out, phrase, words
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.find import FindTasks

SYNTAX_GROUPS = ((1, 2), (60, 2), (100, 1), (250, 1))
"""The length and number of a step's chats on syntax. Most are short, as a first call has none to copy."""
FIRST_LENGTHS, LATER_LENGTHS = (350, 500, 700), (700, 1300, 2200, 3800)
"""The lengths of the long chats on recall. Each of the first has a tenth of the steps; the rest alternate."""
OPENING_TOKENS = 300
"""About how many tokens the rules and tools take. The length of a chat does not count them."""
SHORT_LENGTH, TOKENS_PER_SHORT_CHAT = 130, 750
"""A step on recall has one short chat for so many tokens of long ones."""
DEEP_LENGTH = 1000
"""Chats of this length or more have trees of depth 3, if a stage of PPO has."""


@dataclass
class ExampleSampler:
    """Draws the examples of one phase of the warm-up. The seed and the step fix them."""

    chat: ChatFormat
    interfaces: Sequence[Interface]
    args: PPOConfig
    steps: int
    recall_tokens: int = 0
    """About how many tokens a step's long chats have in all. With 0, the phase teaches syntax alone."""
    steered: bool = False
    """Whether recall also teaches the steering vectors and gates that switches need."""

    @property
    def phase(self) -> str:
        return "recall" if self.recall_tokens else "syntax"

    def groups(self, step: int) -> Sequence[tuple[int, int]]:
        """Return the length and number of the chats in each of a step's groups, which weigh the same.

        Syntax has fixed groups. Recall has one of long chats, which lengthen over the phase, and one of
        short.
        """
        tokens = self.recall_tokens
        if not tokens:
            return SYNTAX_GROUPS
        tenth, later = 10 * step // self.steps, LATER_LENGTHS[step % len(LATER_LENGTHS)]
        length = FIRST_LENGTHS[tenth] if tenth < len(FIRST_LENGTHS) else later
        long_chats = min(length, tokens), max(tokens // (OPENING_TOKENS + length), 1)
        short_chats = min(SHORT_LENGTH, tokens - 1), max(tokens // TOKENS_PER_SHORT_CHAT, 1)
        return long_chats, short_chats

    def example(self, step: int, length: int, number: int = 0) -> WarmUpExample:
        """Return a step's `number`-th chat of this length: a labelled random walk, which the seed fixes.

        It draws the tree, its names, the interface and whether there is a query. If PPO trains on queries,
        most short chats on recall have one, and so do a few long ones, mostly in real hierarchies.
        """
        stream = Stream(self.phase, self.args.seed, step, length, number)
        is_short = length <= SHORT_LENGTH
        may_have_query = self.recall_tokens and any(trees.shape == FIND for trees in self.args.tree_kinds)
        has_query = may_have_query and stream.random() < (0.85 if is_short else 0.2)
        if has_query and stream.random() < 0.75:
            real_tasks = FindTasks(tiers=["cut1", "cut2"] if is_short else ["cut2"], split="train")
            task = real_tasks.draw(self.args.seed, stream.below(2**31))
        else:
            is_deep = length >= DEEP_LENGTH and max(self.args.depths) > 2
            task = self._random_tree(3 if is_deep else 2, stream)
            if has_query:
                task = self._with_query(self._with_words_as_names(task, stream), stream)
        interface = draw_interface(task, self.interfaces, self.args.interface_shares, stream)
        if interface is VARIED and not task.query and stream.random() < 0.7:
            task = self._with_words_as_names(task, stream)
        recall = bool(self.recall_tokens)
        return walk_example(self.chat, task, interface, length, stream, recall=recall, steered=self.steered)

    def _random_tree(self, depth: int, stream: Stream) -> Task:
        """Draw an irregular tree, whose k is near that of PPO."""
        k = max(self.args.k + (-1, 0, 1, 3)[stream.weighted((0.2, 0.6, 0.15, 0.05))], 2)
        pool = max(self.args.name_pool, (k + 1) ** depth)
        branching = stream.choice((0.2, 0.5, 0.9))
        trees = TaskFamily(depth, k, "full", branch_probability=branching, name_pool=pool)
        return trees.task(self.args.seed, stream.below(2**31), "train")

    def _with_words_as_names(self, task: Task, stream: Stream) -> Task:
        """Return the task with its nodes renamed to distinct names made of random words."""
        return replace(task, names=tuple(distinct_names(len(task.names), stream, pool=self._words)))

    def _with_query(self, task: Task, stream: Stream) -> Task:
        """Add a query that shuffles random words with some words of each name on the way to the goal."""
        parts = [phrase(self._words, stream, 4) for _ in range(1 + stream.below(2))]
        for node in task.path_to(task.goal)[1:]:
            name_words = re.findall(r"[^\W_]+", task.names[node].lower())
            parts += [word for word in name_words if len(name_words) == 1 or stream.random() < 0.6]
        order = stream.distinct(len(parts), len(parts))
        return task.with_goal(task.goal, " ".join(parts[index] for index in order))

    @cached_property
    def _words(self) -> list[str]:
        """The words that names are made of: ours, and the tokenizer's own.

        A listing spells one of those with a space before it, and a call without.
        """
        tokenizer = self.chat.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        own = {text.strip() for text in texts if re.fullmatch(" ?[a-z]{4,}", text)}
        return sorted({word for word in own if not is_held_out(word)}.union(words()))


class AttentionTargets(NamedTuple):
    """A batch's targets for one attention pattern, padded to the same number in each row."""

    positions: Int[Tensor, "row target"]
    """The positions that attend."""
    wanted: Int[Tensor, "place 3"]
    """A row, a target, and a position that it should attend to."""
    real: Int[Tensor, " item"]
    """The flat indices of the targets that are no padding."""


class WarmUpBatch(NamedTuple):
    """Examples as padded tensors. A *flat index* counts tokens through all the rows."""

    ids: Int[Tensor, "row token"]
    lengths: Int[Tensor, " row"]
    skipped: Int[Tensor, "row token"]
    """How many position ids were left out before each token."""
    targets: Int[Tensor, " target"]
    """The flat indices of the tokens after which a reply's next token is predicted."""
    steering: Int[Tensor, "target vector"]
    gates: Int[Tensor, "target gate"]
    """It has no rows in the phase on syntax."""
    options: Int[Tensor, "option 3"]
    """A target, a token that may follow it, and whether its steering allows that token."""
    shares: Float[Tensor, " option"]
    copies: Int[Tensor, " copy"]
    facts: dict[ProbedFact, Int[Tensor, "question 3"]]
    """A flat index, the child that is asked about or else 0, and the answer."""
    attention: dict[AttentionPattern, AttentionTargets]


def collate(examples: Sequence[WarmUpExample]) -> WarmUpBatch:
    """Pad the examples on the right, and return their tokens and all their labels as one batch of tensors."""
    ids = pad_sequence([torch.tensor(example.ids) for example in examples], batch_first=True)
    width = ids.shape[1]
    rows = [(row * width, example) for row, example in enumerate(examples)]
    gaps = torch.tensor([[example.gaps.get(at, 0) for at in range(width)] for example in examples])
    targets = [target for example in examples for target in example.targets]
    options = (
        (number, token, token in (target.asked or target.shares))
        for number, target in enumerate(targets)
        for token in target.shares
    )
    facts: dict[ProbedFact, list[tuple[int, ...]]] = {fact: [] for fact in ProbedFact}
    for start, example in rows:
        for position, fact, child, answer in example.facts:
            facts[fact].append((start + position, child, answer))
    return WarmUpBatch(
        ids=ids,
        lengths=torch.tensor([len(example.ids) for example in examples]),
        skipped=gaps.cumsum(1),
        targets=torch.tensor([start + target.position for start, row in rows for target in row.targets]),
        steering=_matrix((target.steering for target in targets), len(Steering._fields)),
        gates=_matrix((gates for row in examples for gates in row.gates.values()), len(Gates._fields)),
        options=_matrix(options, 3),
        shares=torch.tensor([share for target in targets for share in target.shares.values()]),
        copies=torch.tensor([start + at for start, row in rows for at in row.copies], dtype=torch.long),
        facts={fact: _matrix(questions, 3) for fact, questions in facts.items()},
        attention={pattern: _attention_targets(examples, pattern) for pattern in AttentionPattern},
    )


def _attention_targets(examples: Sequence[WarmUpExample], pattern: AttentionPattern) -> AttentionTargets:
    """Collate the targets of one pattern. Padding attends from the first token to itself."""
    rows = [[(at, places) for at, kind, places in row.attention if kind is pattern] for row in examples]
    width = max(map(len, rows))
    padded = [row + [(0, [])] * (width - len(row)) for row in rows]
    wanted = (
        (row, number, place)
        for row, targets in enumerate(padded)
        for number, (_, places) in enumerate(targets)
        for place in places or [0]
    )
    real = [row * width + number for row, targets in enumerate(rows) for number in range(len(targets))]
    positions = torch.tensor([[at for at, _ in row] for row in padded], dtype=torch.long)
    return AttentionTargets(positions, _matrix(wanted, 3), torch.tensor(real, dtype=torch.long))


def _matrix(rows: Iterable[tuple[int, ...]], columns: int) -> Tensor:
    """Stack tuples into an integer tensor, which has this many columns even if it has no rows."""
    return torch.from_numpy(np.array(list(rows), np.int64).reshape(-1, columns))
