"""The compact transcript as token ids, in any tokenizer."""

from functools import lru_cache
from itertools import count

from transformers import PreTrainedTokenizerBase

from tree_tasks.errors import InputError
from tree_tasks.rules import OPEN, Episode, Step
from tree_tasks.tasks import Task
from tree_tasks.text import action_text, error_text, move_text


class CompactFormat:
    """Tokenizes word by word, so a transcript only ever grows at its end.

    With a `name_pool`, the tokenizer knows those names and the keywords and nothing else.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, k: int, *, name_pool: int | None = None, preamble: str = ""
    ) -> None:
        self.tokenizer = tokenizer
        self.k = k
        self.pool = None if name_pool is None else frozenset(f"n{number}" for number in range(name_pool))
        self.word = lru_cache(maxsize=1 << 15)(self._word)
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.prefix: list[int] = [*([] if start is None else [start]), *self._encode(preamble)]
        self.actions = [self.word(action_text(action)) for action in range(k + 1)]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def _word(self, text: str) -> tuple[int, ...]:
        # SentencePiece spells a word differently at the start of a text, so put one before it.
        return tuple(self._encode(f"{OPEN} {text}")[len(self._encode(OPEN)) :])

    def check(self, task: Task) -> None:
        if task.k != self.k:
            raise InputError(
                f"the tree has k = {task.k} but the agent was built for k = {self.k}; use trees with that k."
            )
        if self.pool is not None and len(task.names) > len(self.pool):
            raise InputError(
                f"the tree has {len(task.names):,} nodes but the agent knows only {len(self.pool):,} names."
            )

    def names(self, task: Task) -> tuple[str, ...]:
        """The names as the model sees them: each one it lacks becomes an unused one that it has."""
        if self.pool is None or self.pool.issuperset(task.names):
            return task.names
        self.check(task)
        taken = set(task.names)
        spare = (name for number in count() if (name := f"n{number}") not in taken)
        return tuple(name if name in self.pool else next(spare) for name in task.names)

    def observation(self, episode: Episode, node: int, names: tuple[str, ...]) -> tuple[int, ...]:
        return self.word(episode.status(node)) + self.word(names[node])

    def turn(self, episode: Episode, step: Step, names: tuple[str, ...]) -> tuple[int, ...]:
        """A move and its result. A small vocabulary has no words for errors: the node repeats."""
        action = step.move.action
        tokens = self.word(move_text(step)) if action is None else self.actions[action]
        if step.error and self.pool is None:
            tokens += self.word(error_text(step))
        return tokens + self.observation(episode, step.node, names)


class Transcript:
    """The ids of one episode, kept in step with it."""

    def __init__(self, compact: CompactFormat, episode: Episode) -> None:
        self._compact, self._episode = compact, episode
        self._names = compact.names(episode.task)
        self._ids = [*compact.prefix, *compact.observation(episode, 0, self._names)]
        self._steps = 0

    def ids(self) -> list[int]:
        steps = self._episode.steps
        while self._steps < len(steps):
            self._ids += self._compact.turn(self._episode, steps[self._steps], self._names)
            self._steps += 1
        return self._ids
