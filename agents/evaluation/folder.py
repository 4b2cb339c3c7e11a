"""An evaluation's folder, to which later commands add models, depths and episodes."""

import hashlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

from agents.evaluation.transcripts import StoredEpisode, read_episodes, write_episodes
from agents.options import PROMPT, without_secrets
from agents.rollouts import Description
from tree_tasks import InputError, Interface, Outcome, Task, TaskFamily, task_record
from tree_tasks.game.deep_trees import DeepTask
from tree_tasks.game.episode import variant_name
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import GOAL_LEFT_OUT, MAX_NODES
from tree_tasks.sources.benchmark import HORIZON, RULES_VERSION, Cell, Fingerprints
from tree_tasks.sources.requested import RequestedEpisodes
from tree_tasks.storage import migrations
from tree_tasks.storage.files import JsonObject, library_versions, read_json, write_json
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.user_code import code_digest, require_same_code

SETTINGS_FILE = "settings.json"
_LEARNED = ("prompt", "first_prompt", "temperature", "sent_fields", "refused_fields")
"""The parts of a description that are known only once an endpoint has answered."""


class EvaluationFolder:
    """The settings and episodes in a folder. Making one writes nothing, and refuses other rules or tasks."""

    def __init__(self, output: OutputFolder, requested: RequestedEpisodes, *, overwrite: bool) -> None:
        """Unless `overwrite` is set, read the stored settings, and refuse other rules, code or tasks."""
        self.output = output
        self.requested = requested
        self._overwrite = overwrite
        options = requested.options
        self.rules: JsonObject = {
            "seed": options.seed,
            "lenient": options.lenient,
            "rules_version": RULES_VERSION if options.lenient else None,
            "step_limit": None if requested.is_horizon else options.step_limit,
            "environment": variant_name(requested.environment),
            "benchmark": HORIZON if requested.is_horizon else None,
            "queries": requested.has_queries or None,
        }
        stored: JsonObject = {}
        if not overwrite and output.ours():
            if not output.ours(SETTINGS_FILE):
                raise InputError(
                    f"{output.path} holds other results; choose another output_dir, or pass --overwrite."
                )
            stored = migrations.settings(read_json(output.path / SETTINGS_FILE), output.path)
        self.models = {name: without_secrets(model) for name, model in stored.get("models", {}).items()}
        self.asked: dict[str, dict[str, list[int]]] = stored.get("asked", {})
        """For each model and kind of tree, the numbers of episodes that commands have asked for."""
        self.origins: dict[str, JsonObject] = stored.get("origins", {})
        """For each model and kind of tree, the source of its tasks, its step limit and the libraries."""
        self.first_task = stored.get("first_task") or task_record(_storable(next(requested.tasks())[1]))
        """Every first prompt is made from it, so that prompts can be compared when tasks are added."""
        self._stored_code = stored.get("code")
        self._code = {"environment": code_digest(requested.environment)}
        if stored:
            self._require_same_leniency(stored)
            for key, value in self.rules.items():
                self._require_same(key, stored.get(key), value)
            require_same_code(self._stored_code, self._code, output.path)
            self._require_same_tasks()

    def _require_same(self, what: str, old: object, new: object) -> None:
        """Refuse to continue if a setting differs from the stored one."""
        if old != new:
            raise InputError(
                f"{self.output.path} holds a run with {what} {old}, not {new}; repeat its command to "
                "continue it, give a model another --name, choose another output_dir, or pass --overwrite."
            )

    def _require_same_leniency(self, stored: JsonObject) -> None:
        """Raise `InputError` if the stored run has another version of the lenient rules than today's.

        Raise it too if this command is lenient and the stored run is not. The reverse is left to
        `_require_same`.
        """
        start = f"{self.output.path} holds a run with"
        if stored.get("rules_version") not in (None, RULES_VERSION):
            raise InputError(f"{start} an earlier version of the lenient rules; choose another output_dir.")
        if self.rules["lenient"] and not stored.get("lenient"):
            raise InputError(f"{start} the paper's rules; --no-lenient continues it.")

    def _require_same_tasks(self) -> None:
        """Raise `InputError` if a stored episode's model is unknown, or its task is not the requested one.

        Episodes of an older format, which `asked` does not cover, are added to it.
        """
        digests = {place: task.digest for place, task in self.requested.tasks()}
        not_asked = Counter[tuple[str, Cell]]()
        for episode in self.episodes():
            cell, number = place = episode.place
            digest = episode.task.digest
            if episode.model not in self.models or digests.get(place, digest) != digest:
                row = cell.group or f"of depth {cell.depth}"
                raise InputError(
                    f"{self.output.path} holds a run with other tasks in the row {row}; repeat its tasks "
                    "with their --split (test or all), choose another output_dir, or pass --overwrite."
                )
            if cell.key not in self.asked.get(episode.model, ()):
                not_asked[episode.model, cell] = max(number + 1, not_asked[episode.model, cell])
        for (name, cell), count in not_asked.items():
            self.note_asked(name, cell, count)

    def episodes(self) -> Iterable[StoredEpisode]:
        """Return the stored episodes, or none if they are about to be overwritten."""
        return () if self._overwrite else read_episodes(self.output.path, self.requested.tasks)

    def add_model(self, name: str, description: Description, interface: Interface, rules: str | None) -> None:
        """Note in memory that a model is to play the requested episodes, and where their tasks come from.

        A known model is refused if its settings or its interface's code have changed. `rules` is the text of
        the user's own rules, if there is one.
        """
        code = {f"interface of {name}": code_digest(interface)}
        if name in self.models:
            require_same_code(self._stored_code, code, self.output.path)
        self._code |= code
        self.update_model(name, description)
        options, source = self.requested.options, self.requested.source
        origin: JsonObject = {"tasks": source.origin}
        own_code = [self._code["environment"], *code.values(), rules]
        if any(own_code):
            origin["own_code"] = hashlib.sha256(repr(own_code).encode()).hexdigest()[:8]
        needs_seed_0 = options.seed and not source.origin["drawn"]
        with_seed_0 = Fingerprints(self.requested.fixed(0) if needs_seed_0 else ())
        for cell, count in self.requested.counts.items():
            self.note_asked(name, cell, count)
            first = origin | {"step_limit": None, "versions": library_versions()}
            known = self.origins.setdefault(name, {}).setdefault(cell.key, first)
            known["step_limit"] = max(known["step_limit"] or 0, options.step_limit or 0) or None
            if count == max(self.asked[name][cell.key]):  # The largest command makes the row.
                known |= origin
                if (tasks := cell._replace(memory=ALL)) in with_seed_0.counts:
                    known["seed_0_fingerprint"] = with_seed_0.of(tasks)

    def update_model(self, name: str, new: Description) -> None:
        """Keep `new` as a model's description, and raise `InputError` if it contradicts the stored one.

        `new` is changed in place: it gains the stored notes, and whatever only the earlier run learned of an
        endpoint.
        """
        old = self.models.get(name, new)
        for key in [*old, *(key for key in (*PROMPT, "model") if key in new)]:
            if key == "notes":
                new[key] = list(dict.fromkeys([*(old[key] or ()), *(new.get(key) or ())])) or new.get(key)
            elif key in _LEARNED and None in (old.get("prompt"), new.get("prompt")):
                new[key] = old[key] if new.get("prompt") is None else new.get(key)
            elif key == "first_prompt" and old[key] != new.get(key):  # It is too long to quote.
                self._require_same(f"{name}'s prompt", f"as in {SETTINGS_FILE}", "this one")
            else:
                self._require_same(f"{name}'s {key}", old.get(key), new.get(key))
        self.models[name] = new

    def note_asked(self, name: str, cell: Cell, count: int) -> None:
        """Add `count` to the numbers of episodes that were asked of a model on a kind of tree.

        A row of the results covers the largest such number that is complete.
        """
        asked = self.asked.setdefault(name, {})
        asked[cell.key] = sorted({*asked.get(cell.key, ()), count})

    def finished(self, name: str) -> set[tuple[Cell, int]]:
        """Return the kind of tree and number of each requested episode that a model need not play again."""
        return {
            episode.place
            for episode in self.episodes()
            if episode.model == name and self._is_requested(episode) and not self._needs_replay(episode)
        }

    def _is_requested(self, episode: StoredEpisode) -> bool:
        """Return whether this command asks for the episode's kind of tree and number, whatever its model."""
        cell, number = episode.place
        return number < self.requested.counts.get(cell, 0)

    def _needs_replay(self, episode: StoredEpisode) -> bool:
        """Return whether the episode must be played again, because an endpoint error ended it.

        In the horizon benchmark, so must one that met a lower step limit than this command's.
        """
        if self.requested.is_horizon and episode.outcome is Outcome.STEP_LIMIT:
            return episode.actions < (self.requested.options.step_limit or 0)
        return episode.outcome is Outcome.ENDPOINT_ERROR

    def begin(self, names: Container[str]) -> None:
        """Write the settings, and rewrite the stored episodes without those that these models will replay.

        Duplicates and a torn last line go too. With `overwrite`, all of the earlier results are deleted.
        """

        def kept_episodes() -> Iterator[StoredEpisode]:
            seen = set()
            for episode in self.episodes():
                key = episode.model, episode.place
                is_replayed = (
                    episode.model in names and self._is_requested(episode) and self._needs_replay(episode)
                )
                if key not in seen and not is_replayed:
                    seen.add(key)
                    yield episode

        replaced = ["*"] if self._overwrite else []
        with self.output.writing(*replaced, also=self._files_with_secrets()) as staging:
            write_json(staging / SETTINGS_FILE, self._settings())
            write_episodes(staging, kept_episodes())
        self._overwrite = False

    def _files_with_secrets(self) -> dict[str, str | None]:
        """Return the hashes of the files in which an earlier release stored a key, so that none is copied."""
        models = {}
        with suppress(InputError):  # The settings are missing or, with `overwrite`, may be damaged.
            models = read_json(self.output.path / SETTINGS_FILE).get("models", {})
        if all(model == without_secrets(model) for model in models.values()):
            return {}
        return self.output.present_hashes(SETTINGS_FILE, "results.json", "report.html")

    def save_settings(self) -> None:
        """Write settings.json anew, and leave the episodes as they are."""
        with self.output.writing() as staging:
            write_json(staging / SETTINGS_FILE, self._settings())

    def _settings(self) -> JsonObject:
        """Return settings.json: the rules, models, code hashes, counts asked for, origins and first task."""
        return self.rules | {
            "models": self.models,
            "code": (self._stored_code or {}) | self._code,
            "asked": self.asked,
            "origins": self.origins,
            "first_task": self.first_task,
        }


def _storable(task: Task) -> Task:
    """Return the task, or a stand-in with a like first prompt if a file could not hold it.

    A `DeepTask` becomes a tree of depth 1, and a task without a goal gets its first leaf as one.
    """
    if isinstance(task, DeepTask):
        return TaskFamily(1, task.k, name_pool=MAX_NODES).task(0, 0)
    return task.with_goal(task.leaves[0]) if task.goal == GOAL_LEFT_OUT else task
