"""The compact transcript as token ids, in any tokenizer."""

import re
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import count

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Tokens, TrainedFormat
from agents.rendering.encoding import Encoder, Span, opening_spans, start_of_text
from tree_tasks.errors import InputError
from tree_tasks.game.episode import OPEN, Episode, Observation, Step, Transcript
from tree_tasks.game.tasks import NAME_POOL, Task
from tree_tasks.interfaces import UPDOWN, Interface, require_fixed


class _AliasesOnSight(dict[str, str]):
    """For a tree with more nodes than the model has names, of which a short game sees only some."""

    def __init__(self, pool: int) -> None:
        super().__init__({"": ""})  # It is never empty, which would mean that no name needs an alias.
        self._pool, self._free = pool, {f"n{number}" for number in range(pool)}

    def get(self, name: str, _: object = None) -> str:
        if name not in self:
            if not self._free:
                raise InputError(
                    f"the game has met all {self._pool} names that the agent knows; lower step_limit."
                )
            spare = (f"n{number % self._pool}" for number in count(zlib.crc32(name.encode())))
            self[name] = next(alias for alias in spare if alias in self._free)
            self._free.remove(self[name])
        return self[name]


class CompactFormat(TrainedFormat):
    """Tokenizes word by word, so a transcript only ever grows at its end.

    With a `name_pool`, the tokenizer knows those names and the keywords and nothing else.
    """

    name = "compact"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        k: int,
        *,
        name_pool: int | None = None,
        preamble: str = "",
        interface: Interface = UPDOWN,
    ) -> None:
        self.tokenizer, self.k, self.interface = tokenizer, k, interface
        self.calls = [str(call) for call in require_fixed(interface, k, "the compact format")]
        self.pool = None if name_pool is None else frozenset(f"n{number}" for number in range(name_pool))
        self._vocabulary = set() if name_pool is None else set(tokenizer.get_vocab())
        self.word = lru_cache(maxsize=1 << 15)(self._word)
        self._words = lru_cache(maxsize=1 << 15)(lambda words: sum(map(self.word, words), ()))
        self._encoder = Encoder(tokenizer)
        self.prefix = start_of_text(tokenizer) + self._encoder.encode(self._encoder.literal(preamble))

    @cached_property
    def actions(self) -> list[Tokens]:
        return list(map(self.word, self.calls))

    def actions_at(self, episode: Episode) -> list[Tokens]:
        return self.actions

    def _word(self, text: str) -> Tokens:
        if self.pool is not None and (unknown := set(text.split()) - self._vocabulary):
            raise InputError(
                f"the agent has no token for {min(unknown)!r}; train it in a variant whose `words` list that."
            )
        return tuple(self._encoder.after(OPEN, f" {self._encoder.literal(text)}"))

    def check(self, task: Task) -> None:
        super().check(task)
        if self.pool is not None and (nodes := len(task.names)) > len(self.pool):
            raise InputError(
                f"the tree has {nodes:,} nodes but the agent knows only {len(self.pool):,} names."
            )

    def longest_game(self, episode: Episode, pool: int | None) -> int:
        task, aliases = episode.task, self.aliases(episode.task.names)
        seen = [episode.observe(node) for node in range(len(task.names))]
        lengths = [len(self.word(aliases.get(name, name))) for _, name in seen]
        if pool and self.pool is None:
            widest = max(len(self.word(f"n{number}")) for number in range(pool)[-NAME_POOL:])
            lengths = [widest] * len(lengths)
        turn = max(map(len, self.actions)) + max(len(self.word(status)) for status, _ in seen)
        # Each edge is walked twice, but for those down to the goal. The goal itself is never read.
        edges = sum(
            2 * turn + lengths[node] + lengths[parent] for node, parent in enumerate(task.parents) if node
        )
        saved = sum(turn + lengths[node] for node in task.path_to(task.goal)[:-1])
        return len(self.prefix) + edges - saved + lengths[0] - lengths[task.goal]

    def aliases(self, names: Sequence[str]) -> dict[str, str]:
        """For each name that the model lacks, an unused one that it has."""
        if self.pool is None or self.pool.issuperset(names):
            return {}
        if len(names) > len(self.pool):
            return _AliasesOnSight(len(self.pool))
        taken, aliases = set(names), {}
        for name in (name for name in names if name not in self.pool):
            number = int(name[1:]) if re.fullmatch(r"n[0-9]+", name) else 0  # Drawn names stay as varied.
            spare = (f"n{other % len(self.pool)}" for other in count(number))
            aliases[name] = next(alias for alias in spare if alias not in taken)
            taken.add(aliases[name])
        return aliases

    def transcript(self, episode: Transcript) -> Callable[[], list[int]]:
        aliases, actions = self.aliases(episode.node_names), self.actions
        ids, written = list(self.prefix), 0

        def so_far() -> list[int]:
            nonlocal written
            for seen in episode.observations[written:]:
                if written:
                    step = episode.steps[written - 1]
                    ids.extend(self._refused(step) if step.error else actions[step.move.action or 0])
                ids.extend(self._words((seen.status, aliases.get(seen.name, seen.name)) if aliases else seen))
                written += 1
            return ids

        return so_far

    def spans(self, episode: Episode, seen: Sequence[Observation], actions: Sequence[int]) -> list[Span]:
        spans, aliases = opening_spans(self.prefix), self.aliases(episode.node_names)
        for turn, (status, name) in enumerate(seen):
            words = [("status", status), ("name", aliases.get(name, name))]
            words += [("move", self.calls[action]) for action in actions[turn : turn + 1]]
            spans += [Span(kind, turn, text, self.word(text)) for kind, text in words]
        return spans

    def _refused(self, step: Step) -> Tokens:
        """A vocabulary of one token a word has none for errors: the node just repeats."""
        action = step.move.action
        tokens = self.word(step.move.reply or "") if action is None else self.actions[action]
        if self.pool is None and step.error:
            tokens += self.word(f"error: {self.interface.refusals[step.error]}.")
        return tokens
