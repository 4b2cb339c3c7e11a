"""The compact transcript with one token a word. Such a vocabulary has only the words of `updown`."""

import re
import zlib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import count

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Calls, Span, Tokens, TrainedFormat, Turn
from agents.rendering.encoding import start_of_text
from agents.rendering.lengths import tour_length
from agents.rendering.spans import opening_spans
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Observation
from tree_tasks.game.tasks import Task
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.interfaces.updown import UPDOWN, require_updown


class _AliasesOnSight(dict[str, str]):
    """For a tree with more nodes than the model has names, of which a short game sees only some."""

    def __init__(self, pool: int) -> None:
        super().__init__({"": ""})  # It is never empty, which would mean that no name needs an alias.
        self._pool = pool
        self._free = {f"n{number}" for number in range(pool)}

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


class WordFormat(TrainedFormat):
    """The tokenizer knows `name_pool` names, the keywords, and nothing else."""

    name = "compact"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, k: int, name_pool: int) -> None:
        self.tokenizer, self.k = tokenizer, k
        self.pool = frozenset(f"n{number}" for number in range(name_pool))
        self._ids: dict[str, int] = tokenizer.get_vocab()
        self._start = tuple(start_of_text(tokenizer))
        self._tokens = cache(self._split)
        self._turn = lru_cache(maxsize=1 << 16)(self._make_turn)
        self.actions: Calls = tuple(self._tokens(str(call)) for call in UPDOWN.calls(View(k)))

    def calls(self, interface: Interface, view: View) -> Calls:
        return self.actions

    def turns(self, episode: Transcript) -> Iterator[Turn]:
        """There is no word for an error, so after a refused move the node just repeats."""
        require_updown(episode.interface)
        aliases = self.aliases(episode.node_names)
        action, start = None, self._start
        for number in count():
            seen = episode.observations[number]
            if aliases:
                seen = seen._replace(name=aliases.get(seen.name, seen.name))
            yield self._turn(action, seen, start)
            action, start = episode.steps[number].move.action, ()

    def _make_turn(self, action: int | None, seen: Observation, start: Tokens) -> Turn:
        move = () if action is None else self.actions[action]
        return Turn(
            move, start + self._tokens(seen.status) + self._tokens(seen.name), self.actions, self._label
        )

    def _label(self, seen: Tokens, turn: int) -> list[Span]:
        start = 0 if turn else len(self._start)
        facts = (("status", seen[start:-1]), ("name", seen[-1:]))
        spans = [
            Span(kind, turn, " ".join(self.tokenizer.convert_ids_to_tokens(part)), part)
            for kind, part in facts
        ]
        return spans if turn else [*opening_spans(self._start), *spans]

    def _split(self, text: str) -> Tokens:
        if unknown := [word for word in text.split() if word not in self._ids]:
            raise InputError(
                f"the agent has no token for {min(unknown)!r}; train it in a variant whose `words` list that."
            )
        return tuple(self._ids[word] for word in text.split())

    def check(self, task: Task) -> None:
        task.require_plain(self.k)
        if (nodes := len(task.names)) > len(self.pool):
            raise InputError(
                f"the tree has {nodes:,} nodes but the agent knows only {len(self.pool):,} names."
            )

    def longest_episode(self, episode: Episode, pool: int | None) -> int:
        nodes = range(len(episode.task.names))
        turn = 2 + max(len(self._tokens(episode.observe(node).status)) for node in nodes)
        return len(self._start) + tour_length(episode.task, [turn] * len(nodes))

    def aliases(self, names: Sequence[str]) -> dict[str, str]:
        """For each name that the model lacks, an unused one that it has."""
        if self.pool.issuperset(names):
            return {}
        if len(names) > len(self.pool):
            return _AliasesOnSight(len(self.pool))
        taken = set(names)
        aliases = {}
        for name in (name for name in names if name not in self.pool):
            number = int(name[1:]) if re.fullmatch(r"n[0-9]+", name) else 0  # Drawn names stay as varied.
            spare = (f"n{other % len(self.pool)}" for other in count(number))
            aliases[name] = next(alias for alias in spare if alias not in taken)
            taken.add(aliases[name])
        return aliases
