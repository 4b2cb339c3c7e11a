"""An evaluation's folder, to which later commands add models, depths and episodes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents.endpoints.secrets import without_secrets
from agents.evaluation import journal
from agents.evaluation.plan import Plan, Slot
from agents.evaluation.schema import Description, Record, Row
from agents.evaluation.tally import Tally, cell_of
from agents.options import PROMPT
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Outcome
from tree_tasks.game.variants import variant_name
from tree_tasks.interfaces import INTERFACES, UPDOWN
from tree_tasks.sources.benchmark import HORIZON, Cell, Fingerprints
from tree_tasks.sources.records import task_record
from tree_tasks.storage.files import FORMAT_VERSION, NEWEST_FORMAT, read_json, write_json
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.user_code import code_digest, require_same_code

SETTINGS_FILE = "settings.json"
_LEARNED = ("prompt", "first_prompt", "temperature", "sent_fields", "refused_fields")
"""Known only once an endpoint has answered."""


class Ledger:
    """The folder's settings and episodes, checked against a plan. Making one writes nothing.

    A folder that an earlier release began keeps its tasks and random streams, and can gain only models.
    """

    def __init__(self, folder: OutputFolder, plan: Plan, *, afresh: bool) -> None:
        self.folder, self.plan = folder, plan
        stored = read_json(folder.path / SETTINGS_FILE) if folder.ours(SETTINGS_FILE) and not afresh else {}
        if not (stored or afresh) and folder.ours():
            raise InputError(
                f"{folder.path} holds other results; choose another output_dir, or pass --overwrite."
            )
        self.is_early = stored.get("format_version") == FORMAT_VERSION
        self.rules: dict[str, Any] = {
            "seed": plan.seed,
            "lenient": plan.lenient,
            "step_limit": None if plan.horizon else plan.step_limit,
            "environment": variant_name(plan.environment),
            "benchmark": HORIZON if plan.horizon else None,
        }
        self.rules |= {"task_fingerprint": plan.fingerprints.overall()} if self.is_early else {}
        for key, value in self.rules.items() if stored else ():
            if stored.get(key) != value:
                raise _refusal(folder.path, key, stored.get(key), value)
        self._code: dict[str, str | None] = dict(stored.get("code") or {})
        self._stored_code = stored.get("code")
        self._check_code("environment", plan.environment, is_known=bool(stored))
        self.models = {name: without_secrets(each) for name, each in stored.get("models", {}).items()}
        self._asked: dict[str, dict[str, list[int]]] = stored.get("asked", {})
        """For each model and kind of tree, the numbers of episodes that commands have asked for."""
        self._early_slots = [slot for slot, _ in plan.slots()] if self.is_early else []
        for name in self.models if self.is_early else ():
            self.ask(name, plan.fingerprints.counts)
        self._afresh = afresh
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
        for slot, record in self.records():
            if (
                record["model"] not in self.models
                or digests.get(slot, found := journal.digest_of(record)) != found
            ):
                raise InputError(
                    f"{self.folder.path} holds a run with other tasks of depth {slot.cell.depth}; repeat its "
                    "tasks, choose another output_dir, or pass --overwrite."
                )

    def records(self) -> Iterator[tuple[Slot, Record]]:
        for record in () if self._afresh else journal.read_records(self.folder.path / journal.FILE):
            yield self._slot(record), record

    def _slot(self, record: Record) -> Slot:
        if not self.is_early:
            return Slot(cell_of(record), record["number"])
        if record["index"] not in range(len(self._early_slots)):
            raise InputError(
                f"{self.folder.path / journal.FILE} holds episodes of another run; pass --overwrite."
            )
        return self._early_slots[record["index"]]

    def admit(self, name: str, description: Description, interface: object) -> None:
        """A model that the folder knows must have the settings that it had."""
        self._check_code(f"interface of {name}", interface, is_known=name in self.models)
        self.update(name, description)
        self.ask(name, self.plan.fingerprints.counts)

    def update(self, name: str, new: Description) -> None:
        """What an endpoint has not told one run is taken from the other."""
        old = {"interface": UPDOWN.name} | self.models.get(name, new)
        if old.get("prompt") and "first_prompt" not in old and new.get("first_prompt"):
            new["notes"] = [
                *new["notes"],
                "An earlier release began this run, perhaps with other prompts or sampling.",
            ]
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
        asked = self._asked.setdefault(name, {})
        for cell, count in counts.items():
            asked[json.dumps(cell)] = sorted({*asked.get(json.dumps(cell), ()), count})

    def finished(self, name: str) -> set[Slot]:
        return {
            slot for slot, record in self.records() if record["model"] == name and self._stands(slot, record)
        }

    def _stands(self, slot: Slot, record: Record) -> bool:
        """An outage is played again, and so is a game of the horizon that a lower limit cut short."""
        cut_short = record["outcome"] == Outcome.STEP_LIMIT and len(record["actions"]) < (
            self.plan.step_limit or 0
        )
        again = record["outcome"] == Outcome.ENDPOINT_ERROR or (self.plan.horizon and cut_short)
        return not again or slot.number >= self.plan.fingerprints.counts.get(slot.cell, 0)

    def begin(self, names: list[str]) -> None:
        """Store the settings, and drop the episodes that these models will play again."""
        self.save(*["*"] * self._afresh)
        self._afresh, seen = False, set()

        def stands(record: Record) -> bool:
            key = (record["model"], self._slot(record))
            keep = key not in seen and (record["model"] not in names or self._stands(key[1], record))
            seen.update([key] * keep)
            return keep

        journal.keep_only(self.folder, stands)

    def save(self, *replaces: str) -> None:
        settings = self.rules | {"models": self.models, "code": self._code}
        if not self.is_early:
            settings |= {"format_version": NEWEST_FORMAT, "asked": self._asked, "first_task": self.first_task}
        with self.folder.writing(*replaces) as staging:
            write_json(staging / SETTINGS_FILE, settings)

    def rows(self) -> tuple[list[Row], Fingerprints, dict[str, int]]:
        """The rows, the fingerprints of all tasks in them, and how many episodes each model still lacks.

        Short games end first, so a row counts only a number of episodes that was asked for and is complete.
        """
        digests: dict[tuple[str, Cell], dict[int, bytes]] = defaultdict(dict)
        for slot, record in self.records():
            digests[record["model"], slot.cell][slot.number] = journal.digest_of(record)
        sizes = {
            (name, cell): max(
                each for each in (0, *self._asked[name][json.dumps(cell)]) if found.keys() >= set(range(each))
            )
            for (name, cell), found in digests.items()
        }
        tallies: dict[tuple[str, Cell], Tally] = defaultdict(Tally)
        for slot, record in self.records():
            if slot.number < sizes[record["model"], slot.cell]:
                tallies[record["model"], slot.cell].add(record)
        rows, overall, order = [], Fingerprints(), list(self.models)
        for name, cell in sorted(tallies, key=lambda key: (order.index(key[0]), _order(key[1]))):
            own = Fingerprints()
            for number in range(sizes[name, cell]):
                own.add_digest(cell, digests[name, cell][number])
                if number == overall.counts.get(cell, 0):
                    overall.add_digest(cell, digests[name, cell][number])
            row = {
                "model": name,
                "interface": self.models[name].get("interface", UPDOWN.name),
                **cell._asdict(),
            }
            row |= tallies[name, cell].row(horizon=self.plan.horizon)
            rows.append(
                row | {"task_fingerprint": own.of(cell), "benchmark": self._tag(name, own.benchmark(cell))}
            )
        lacking = {
            name: sum(map(max, asked.values()))
            - sum(len(found) for key, found in digests.items() if key[0] == name)
            for name, asked in self._asked.items()
        }
        return rows, overall, {name: count for name, count in lacking.items() if count > 0}

    def _tag(self, name: str, tag: str | None) -> str | None:
        """A benchmark's tasks earn its tag only under its own rules, in our own words."""
        model = self.models[name]
        changed = [self.rules[key] for key in ("lenient", "step_limit", "environment")]
        changed += [
            model.get("rules_file"),
            model.get("examples"),
            model.get("interface", UPDOWN.name) not in INTERFACES,
        ]
        return None if any(changed) or self.plan.horizon != str(tag).startswith(HORIZON) else tag


def _order(cell: Cell) -> tuple[object, ...]:
    return cell.k, cell.goal_prior or (), cell.shape != "perfect", cell.shape, cell.depth


def _refusal(folder: Path, what: str, old: object, new: object) -> InputError:
    return InputError(
        f"{folder} holds a run with {what} {old}, not {new}; repeat its command to continue it, give a model "
        "another --name, choose another output_dir, or pass --overwrite."
    )
