"""Baselines for tasks with queries: a sentence encoder ranks a node's children, or all paths of a tree."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
from transformers.utils import logging

from agents.families.loading import locate
from agents.rollouts import Act, Agent, Description
from tree_tasks import FORGET, UP, Episode, InputError, Move, Outcome, Task, View
from tree_tasks.errors import library_errors, warn
from tree_tasks.game.episode import Rules
from tree_tasks.game.searchers import should_forget
from tree_tasks.storage.files import file_hash, read_json

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class SentenceEncoder:
    """A model of `sentence-transformers`, with its own prompts, limits and measure of similarity."""

    def __init__(self, name: str, *, trust_remote_code: bool = False) -> None:
        """Load the encoder from a folder or the Hub onto the CPU. Refuse pickles and other kinds of model."""
        if not find_spec("sentence_transformers"):
            raise InputError(
                "an encoder needs the extra find; install it with pip install 'tree-tasks[find]'."
            )
        from sentence_transformers import SentenceTransformer, SentenceTransformerModelCardData

        logging.disable_progress_bar()
        folder, commit = Path(name).expanduser(), None
        if not folder.is_dir():
            folder, commit = locate(name)
        with (
            library_errors(f"cannot load the encoder {name}"),
            # For an adapter or a last layer, the library would fall back on a pickle.
            patch("torch.load", side_effect=ValueError("some of its weights are not in safetensors.")),
        ):
            self._model = SentenceTransformer(
                name if commit else str(folder),
                device="cpu",
                revision=commit,
                trust_remote_code=trust_remote_code,
                model_kwargs={"use_safetensors": True, "dtype": "float32"},
                model_card_data=SentenceTransformerModelCardData(local_files_only=True),
            )
        if kind := _other_kind(folder):
            raise InputError(f"{name} is a {kind}; give a model that embeds each text as one vector.")
        self.identity = {"encoder": name, "revision": commit or _digest(folder)}
        self._queries: dict[str, np.ndarray] = {}
        self._names: dict[str, np.ndarray] = {}

    def likeness(self, choices: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """Return, for each query and its names, the similarity of each name to the query."""
        queries = sorted({query for query, _ in choices} - self._queries.keys())
        names = sorted({name for _, listed in choices for name in listed} - self._names.keys())
        self._queries.update(zip(queries, self._model.encode_query(queries), strict=True))
        self._names.update(zip(names, self._model.encode_document(list(map(_as_words, names))), strict=True))
        likeness = []
        for query, listed in choices:
            vectors = np.stack([self._queries[query], *(self._names[name] for name in listed)])
            likeness.append(self._model.similarity(vectors[0], vectors[1:])[0].tolist())
        return likeness


def _other_kind(folder: Path) -> str | None:
    """Return None for a sentence encoder, or the other kind that its files name, such as `CrossEncoder`."""
    settings = folder / "config_sentence_transformers.json"
    if settings.is_file() and (kind := read_json(settings).get("model_type")):
        return None if kind == "SentenceTransformer" else kind
    config = folder / "config.json"
    if config.is_file() and "SequenceClassification" in str(read_json(config).get("architectures")):
        return "CrossEncoder"
    return None


def _digest(folder: Path) -> str:
    """Return a hash of an encoder's weights and settings, which lie in several folders."""
    files = sorted([*folder.rglob("*.json"), *folder.rglob("*.safetensors")])
    return f"sha256:{hashlib.sha256(''.join(map(file_hash, files)).encode()).hexdigest()[:16]}"


class EncoderSearcher(Agent):
    """An agent that enters the untried child whose name is most like the query. It sees only names.

    Like `dfs`, it knows from the episode which children it has tried, whichever turns a memory shows.
    """

    def __init__(self, name: str, encoder: SentenceEncoder, *, backtracks: bool) -> None:
        self.name = name
        self._encoder, self._backtracks = encoder, backtracks

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Return the function that ranks the children and moves in these episodes."""

        def act(live: list[int]) -> list[Move | int]:
            """Return a move for each of the episodes that are still running."""
            playing = [episodes[index] for index in live]
            choices = [(game.task.query or "", _listed_names(game)) for game in playing]
            return list(map(self._move, playing, self._encoder.likeness(choices)))

        return act

    def _move(self, episode: Episode, likeness: list[float]) -> Move | int:
        """Return the untried child that is most like the query. If none is left, go up, or give up if greedy.

        Under the memory `own:N`, it first forgets whatever a search no longer needs.
        """
        if should_forget(episode):
            return FORGET
        moves = episode.right_moves()
        if moves[0] == UP:
            return UP if self._backtracks else Move(None, Outcome.GAVE_UP)

        # Rounded, since the last digits depend on which texts shared a batch.
        return max(moves, key=lambda child: round(likeness[child - 1], 5))

    def check(self, task: Task) -> None:
        """Refuse a task that has no query."""
        if not task.query:
            raise InputError("it ranks by a query, and these tasks have none; give --queries, or use dfs.")

    def describe(self) -> Description:
        """Return what results record: the encoder and its revision."""
        return {"mode": "reference", **self._encoder.identity}


class EncoderRanker(EncoderSearcher):
    """An agent that reads the whole tree, ranks all its paths by the query, and walks to each in turn."""

    def __init__(self, name: str, encoder: SentenceEncoder) -> None:
        super().__init__(name, encoder, backtracks=True)
        self._paths: dict[str, list[str]] = {}

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Rank each episode's paths, and return the function that walks along them."""
        for episode in episodes:
            self.check_rules(episode.rules)
        choices = [(game.task.query or "", self._paths_of(game.task)) for game in episodes]
        walks = list(map(_walk_in_order, episodes, self._encoder.likeness(choices)))
        return lambda live: [FORGET if should_forget(episodes[row]) else next(walks[row]) for row in live]

    def _paths_of(self, task: Task) -> list[str]:
        """Return each node's path below the root, in words. The encoder embeds each text only once."""
        if task.tree_id not in self._paths:
            self._paths[task.tree_id] = [
                " / ".join(_as_words(task.names[above]) for above in task.path_to(node)[1:])
                for node in range(len(task.names))
            ]
        return self._paths[task.tree_id]

    def check_rules(self, rules: Rules) -> None:
        """Refuse the paper's rules, under which no node can be entered twice."""
        if not rules.lenient:
            raise InputError(
                "encoder-rank enters nodes again, so it needs the lenient rules; give --lenient."
            )

    def describe(self) -> Description:
        """Return what results record, with a note on what it is allowed to see."""
        return super().describe() | {"notes": ["It reads the whole tree, which other players cannot."]}


def _walk_in_order(episode: Episode, likeness: list[float]) -> Iterator[Move | int]:
    """Yield the moves of the shortest way to each node not yet seen, the one most like the query first.

    Each move must be played before the next is taken. After the last node it gives up.
    """
    task, seen = episode.task, {0}
    for target in sorted(range(len(likeness)), key=lambda node: -round(likeness[node], 5)):
        onward = dict(pairwise(task.path_to(target)))
        while target not in seen:
            here = episode.node
            yield task.children(here).index(onward[here]) + 1 if here in onward else UP
            seen.add(episode.node)
    yield Move(None, Outcome.GAVE_UP)


def _listed_names(episode: Episode) -> Sequence[str]:
    """Return the current node's children's names. If the interface lists none, warn and give blanks."""
    names, sample = episode.task.child_names(episode.node), View.sample(episode.task.k)
    if sample.children[0] in episode.interface.show(sample):
        return names
    warn(f"the interface {episode.interface.name} lists no names, so an encoder takes the children in order.")
    return [""] * len(names)


def _as_words(name: str) -> str:
    """Return a name split at underscores and camel case, without `.py`: `get_date.py` gives `get date`."""
    return re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name.removesuffix(".py")).strip()
