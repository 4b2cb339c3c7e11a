"""Baselines for tasks with queries: a sentence encoder ranks each node's children by their names."""

import json
import re
from collections.abc import Sequence

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging

from agents.families.loading import locate
from agents.rollouts import Act, Agent, Description
from agents.run_folder import folder_digest
from tree_tasks import UP, Episode, InputError, Move, Outcome, Task
from tree_tasks.errors import first_line

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
_SETTINGS = ("1_Pooling/config.json", "config_sentence_transformers.json", "modules.json")


class SentenceEncoder:
    """Embeds queries and names.

    It pools and prompts as the model's sentence-transformers files say, and by the mean without them.
    """

    def __init__(self, name: str) -> None:
        logging.disable_progress_bar()
        folder, commit = locate(name)
        try:
            if commit:
                snapshot_download(name, revision=commit, allow_patterns=list(_SETTINGS))
            where = name if commit else folder
            self._model = AutoModel.from_pretrained(
                where, revision=commit, use_safetensors=True, dtype="float32"
            )
            self._tokenizer = AutoTokenizer.from_pretrained(where, revision=commit)
            texts = (path.read_bytes() if (path := folder / file).is_file() else b"{}" for file in _SETTINGS)
            pooling, prompts, modules = map(json.loads, texts)
        except Exception as error:  # The Hub client, safetensors and transformers share no base class.
            raise InputError(f"cannot load the encoder {name}: {first_line(error)}") from error
        modes = {key for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on}
        modes |= {pooling["pooling_mode"]} if "pooling_mode" in pooling else set()
        self._takes_first = modes in ({"pooling_mode_cls_token"}, {"cls"})
        is_mean = modes in (set(), {"pooling_mode_mean_tokens"}, {"mean"})
        layers = {module["type"].rpartition(".")[2] for module in modules}
        if not (self._takes_first or is_mean) or layers - {"Transformer", "Pooling", "Normalize"}:
            raise InputError(f"the encoder {name} must end in its first token or in the mean of its tokens.")
        prefixes = prompts.get("prompts") or {}
        self._query_prefix = prefixes.get("query", "")
        self._name_prefix = prefixes.get("document") or prefixes.get("passage", "")
        self.identity = {"encoder": name, "revision": commit or folder_digest(folder)}
        self._vectors: dict[str, Tensor] = {}

    def likeness(self, choices: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
        """Return, for each query and its names, the cosine between the query and each name."""
        texts = [
            [self._query_prefix + query, *(self._name_prefix + _as_words(name) for name in names)]
            for query, names in choices
        ]
        self._embed(
            sorted(
                {text for row in texts for text in row} - self._vectors.keys(),
                key=lambda text: (len(text), text),
            )
        )
        vectors = (torch.stack([self._vectors[text] for text in row]) for row in texts)
        return [(row[1:] @ row[0]).tolist() for row in vectors]

    @torch.no_grad()
    def _embed(self, texts: list[str]) -> None:
        """Compute the unit vector of each text, and keep it."""
        for start in range(0, len(texts), 64):
            batch = texts[start : start + 64]
            inputs = self._tokenizer(
                batch, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
            )
            states = self._model(**inputs).last_hidden_state
            pooled = (
                states[:, 0] if self._takes_first else (states * inputs["attention_mask"][..., None]).sum(1)
            )
            self._vectors.update(zip(batch, torch.nn.functional.normalize(pooled), strict=True))


class EncoderSearcher(Agent):
    """An agent that enters the untried child whose name is most like the query. It sees only names."""

    def __init__(self, name: str, encoder: SentenceEncoder, *, backtracks: bool) -> None:
        self.name = name
        self._encoder, self._backtracks = encoder, backtracks

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Return the function that ranks the children and moves in these episodes."""

        def act(live: list[int]) -> list[Move | int]:
            """Return a move for each of the episodes that are still running."""
            playing = [episodes[index] for index in live]
            choices = [(game.task.query or "", game.task.child_names(game.node)) for game in playing]
            return list(map(self._move, playing, self._encoder.likeness(choices)))

        return act

    def _move(self, episode: Episode, likeness: list[float]) -> Move | int:
        """Return the untried child that is most like the query or, if none is left, go up or give up."""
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


def _as_words(name: str) -> str:
    """Return a name as words: `parseDate` and `parse_date.py` both become two."""
    return re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name.removesuffix(".py")).strip()
