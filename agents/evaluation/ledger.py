"""An evaluation's folder, to which later commands add models, depths and episodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from agents.endpoints.secrets import without_secrets
from agents.evaluation import journal
from agents.evaluation.plan import Plan
from agents.evaluation.played import Played, Slot
from agents.evaluation.schema import Provenance
from agents.options import PROMPT
from agents.rollouts import Description
from tree_tasks.errors import InputError
from tree_tasks.game.moves import Outcome
from tree_tasks.game.variants import variant_name
from tree_tasks.sources.benchmark import HORIZON, Cell
from tree_tasks.sources.records import task_record
from tree_tasks.storage import migrations
from tree_tasks.storage.files import JsonObject, library_versions, read_json, write_json
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.user_code import code_digest, require_same_code

SETTINGS_FILE = "settings.json"
_LEARNED = ("prompt", "first_prompt", "temperature", "sent_fields", "refused_fields")
"""Known only once an endpoint has answered."""


class Ledger:
    """The folder's settings and episodes, checked against a plan. Making one writes nothing."""

    def __init__(self, folder: OutputFolder, plan: Plan, *, afresh: bool) -> None:
        self.folder, self.plan, self._afresh = folder, plan, afresh
        stored: JsonObject = {}
        if folder.ours(SETTINGS_FILE) and not afresh:
            stored = migrations.settings(read_json(folder.path / SETTINGS_FILE), folder.path)
        elif folder.ours() and not afresh:
            raise InputError(
                f"{folder.path} holds other results; choose another output_dir, or pass --overwrite."
            )
        self.rules: JsonObject = {
            "seed": plan.seed,
            "lenient": plan.lenient,
            "step_limit": None if plan.horizon else plan.step_limit,
            "environment": variant_name(plan.environment),
            "benchmark": HORIZON if plan.horizon else None,
            "queries": plan.has_queries or None,
        }
        for key, value in self.rules.items() if stored else ():
            if stored.get(key) != value:
                raise _refusal(folder.path, key, stored.get(key), value)
        self._code: dict[str, str | None] = dict(stored.get("code") or {})
        self._stored_code = stored.get("code")
        self._check_code("environment", plan.environment, is_known=bool(stored))
        self.models = {name: without_secrets(model) for name, model in stored.get("models", {}).items()}
        self.asked: dict[str, dict[str, list[int]]] = stored.get("asked", {})
        """For each model and kind of tree, the numbers of episodes that commands have asked for."""
        self.origins: dict[str, dict[str, Provenance]] = stored.get("origins", {})
        self.first_task = stored.get("first_task") or task_record(next(plan.slots())[1])
        """Every first prompt is made from it, so that prompts can be compared when tasks are added."""
        if stored:
            self._check_tasks()

    def _check_code(self, what: str, code: object, *, is_known: bool) -> None:
        digest = {what: code_digest(code)}
        if is_known:
            require_same_code(self._stored_code, digest, self.folder.path)
        self._code |= digest

    def _check_tasks(self) -> None:
        digests = {slot: task.digest for slot, task in self.plan.slots()}
        not_asked = defaultdict[str, dict[Cell, int]](dict)
        for played in self.episodes():
            cell, number = slot = played.slot
            if played.model not in self.models or (slot in digests and digests[slot] != played.task.digest):
                row = f"in the row {cell.group}" if cell.group else f"of depth {cell.depth}"
                raise InputError(
                    f"{self.folder.path} holds a run with other tasks {row}; repeat its "
                    "tasks, choose another output_dir, or pass --overwrite."
                )
            if cell.key not in self.asked.get(played.model, ()):
                not_asked[played.model][cell] = max(number + 1, not_asked[played.model].get(cell, 0))
        for name, counts in not_asked.items():
            self.ask(name, counts)

    def episodes(self) -> Iterable[Played]:
        def planned() -> dict[int, tuple[object, int]]:
            return {index: (task.names, slot.number) for index, (slot, task) in enumerate(self.plan.slots())}

        return () if self._afresh else journal.read_episodes(self.folder.path, planned)

    def admit(self, name: str, description: Description, interface: object) -> None:
        """A model that the folder knows must have the settings that it had."""
        self._check_code(f"interface of {name}", interface, is_known=name in self.models)
        self.update(name, description)
        self.ask(name, self.plan.fingerprints.counts)
        origins = self.origins.setdefault(name, {})
        limit = self.plan.step_limit
        for cell in self.plan.fingerprints.counts:
            origin = Provenance(tasks=self.plan.source.origin, step_limit=limit, versions=library_versions())
            known = origins.setdefault(cell.key, origin)
            known["step_limit"] = max(known["step_limit"] or 0, limit or 0) or None

    def update(self, name: str, new: Description) -> None:
        """What an endpoint has not told one run is taken from the other."""
        old = self.models.get(name, new)
        for key in [*old, *(key for key in (*PROMPT, "model") if key in new)]:
            if key == "notes":
                new[key] = list(dict.fromkeys([*(old[key] or ()), *(new.get(key) or ())])) or new.get(key)
            elif key in _LEARNED and None in (old.get("prompt"), new.get("prompt")):
                new[key] = old[key] if new.get("prompt") is None else new.get(key)
            elif key == "first_prompt" and old[key] != new.get(key):
                raise _refusal(self.folder.path, f"{name}'s prompt", f"as in {SETTINGS_FILE}", "this one")
            elif old.get(key) != new.get(key):
                raise _refusal(self.folder.path, f"{name}'s {key}", old.get(key), new.get(key))
        self.models[name] = new

    def ask(self, name: str, counts: dict[Cell, int]) -> None:
        asked = self.asked.setdefault(name, {})
        for cell, count in counts.items():
            asked[cell.key] = sorted({*asked.get(cell.key, ()), count})

    def finished(self, name: str) -> set[Slot]:
        return {played.slot for played in self.episodes() if played.model == name and self._stands(played)}

    def _stands(self, played: Played) -> bool:
        """An outage is played again, and so is an episode of the horizon that a lower limit ended."""
        met_lower_limit = played.outcome is Outcome.STEP_LIMIT and len(played.steps) < (
            self.plan.step_limit or 0
        )
        again = played.outcome is Outcome.ENDPOINT_ERROR or (self.plan.horizon and met_lower_limit)
        cell, number = played.slot
        return not again or number >= self.plan.fingerprints.counts.get(cell, 0)

    def begin(self, names: list[str]) -> None:
        """Store the settings, and drop a torn line and the episodes that these models will play again."""

        def kept() -> Iterator[Played]:
            seen = set()
            for played in self.episodes():
                key = (played.model, played.slot)
                if key not in seen and (played.model not in names or self._stands(played)):
                    seen.add(key)
                    yield played

        with self.folder.writing(*["*"] if self._afresh else []) as staging:
            write_json(staging / SETTINGS_FILE, self._settings())
            journal.write_episodes(staging, kept())
        self._afresh = False

    def save(self) -> None:
        with self.folder.writing() as staging:
            write_json(staging / SETTINGS_FILE, self._settings())

    def _settings(self) -> JsonObject:
        return self.rules | {
            "models": self.models,
            "code": self._code,
            "asked": self.asked,
            "origins": self.origins,
            "first_task": self.first_task,
        }


def _refusal(folder: Path, what: str, old: object, new: object) -> InputError:
    return InputError(
        f"{folder} holds a run with {what} {old}, not {new}; repeat its command to continue it, give a model "
        "another --name, choose another output_dir, or pass --overwrite."
    )
