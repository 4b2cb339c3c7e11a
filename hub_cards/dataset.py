"""Datasets of tasks or trajectories: their Parquet files, their manifests and their card.

A dataset folder has a subfolder for each configuration, with a manifest.json and a file for each split.
They are written with pyarrow alone, since `datasets` takes seconds to import.
"""

import hashlib
import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import CardData, RepoCard

from agents import Agent, AgentOptions, load_agent
from agents.evaluation.playing import play_episodes
from hub_cards.cards import LICENSE, NOTICES, RL_TAG, TAGS, card_configs, read_card, render_card
from hub_cards.commands import DatasetOptions
from hub_cards.local_paths import public_name
from tree_tasks import Episode, InputError, Interface, Stream, Task, task_record
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.game.moves import UNSCORED
from tree_tasks.game.tasks import SPLITS
from tree_tasks.sources import benchmark
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.picking import DrawnTasks, TaskSource
from tree_tasks.sources.records import require_listed, split_of_goal
from tree_tasks.sources.task_files import FilePath
from tree_tasks.storage.files import (
    JsonObject,
    library_versions,
    read_json,
    well_formed,
    write_json,
    write_text,
)
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder
from tree_tasks.text.prompts import conversation, refuse_control_tokens

MANIFEST_FILE = "manifest.json"
Manifests = dict[str, JsonObject]
"""The manifest of each configuration, by its name."""
NODES_PER_ROW_GROUP = 30_000
_TEXT, _INTEGER = pa.string(), pa.int32()
TASK_FEATURES = {
    "format_version": _INTEGER,
    "names": pa.list_(_TEXT),
    "parents": pa.list_(_INTEGER),
    "goal": _TEXT,
    "goal_prior": pa.list_(pa.float64()),
    "k": _INTEGER,
    "depth": _INTEGER,
    "shape": _TEXT,
    "query": _TEXT,
    "task_group": _TEXT,
}
_TRAJECTORY_FEATURES = TASK_FEATURES | {
    "messages": pa.list_(pa.json_()),
    "tools": pa.list_(pa.json_()),
    "outcome": _TEXT,
    "reward": pa.float32(),
}


def build_dataset(output_dir: FilePath, **settings: Any) -> JsonObject:
    """Add one configuration to a dataset folder, and return its manifest.

    The keywords are the flags of `tree-tasks dataset`, and `quiet`. Their defaults build the fixed benchmark.
    With `tasks`, rows are those of a hierarchy with queries, and no goal is in two splits.
    With `model`, rows also hold its trajectories.
    """
    settings["output_dir"] = output_dir
    options = DatasetOptions.take(settings)  # What remains are the settings of the model.
    sizes = {split: getattr(options, split) for split in SPLITS}
    if options.only_solved and options.model is None:
        raise InputError("only_solved selects trajectories, so it needs a model.")
    depths = options.depths or (benchmark.DEPTHS if options.model is None else (1, 2))
    families = replace(options, shape=options.shape or benchmark.SHAPES).families(depths)
    for family in families:
        require_listed(family)
    is_own = (options.tasks, options.queries, options.cut) != (None, None, None)
    sources = _own_splits(options) if is_own else {split: DrawnTasks(families, split) for split in SPLITS}
    recorder = _load_recorder(options, settings, next(iter(sources.values())).draw(options.seed, 0))
    played_by = recorder.describe() if recorder else None
    name = _config_name(options.config_name, played_by)

    folder = OutputFolder(output_dir, "dataset")
    folder.require_free(SPARE_CARD_FILE, *config_files(name, SPLITS))
    with folder.claim():
        if folder.finished(f"{name}/*") and not options.overwrite:
            raise InputError(
                f"{folder.path / name} exists; choose another output_dir or config_name, or pass --overwrite."
            )
        edited = edited_card(folder)
        with folder.writing(f"{name}/*") as staging, progress_bar(quiet=options.quiet) as bar:
            (staging / name).mkdir()
            line = bar.add_task(name, total=None if is_own else sum(sizes.values()) * len(families))
            splits = {}
            for split, source in sources.items():
                path, tasks = staging / name / f"{split}.parquet", source.fixed(sizes[split], options.seed)
                if summary := _write_split(path, tasks, recorder, partial(bar.advance, line)):
                    splits[split] = summary
            if not splits:
                raise InputError("no row was kept: all sizes are 0, nothing was solved, or the model failed.")
            fingerprint = splits.get("test", {}).get("fingerprint")
            is_benchmark = sizes == benchmark.SPLIT_SIZES and fingerprint == benchmark.FINGERPRINT
            manifest = {
                "config_name": name,
                "benchmark": benchmark.VERSION if is_benchmark else None,
                "depths": list(dict.fromkeys(depths)),
                "shapes": list(dict.fromkeys(family.shape for family in families)),
                "k": families[0].k,
                "goal_prior": families[0].goal_prior,
                "name_pool": options.name_pool,
                "seed": options.seed,
                "played_by": played_by,
                "splits": splits,
                "versions": library_versions(),
            }
            if is_own:  # The fields about drawn trees then say nothing.
                manifest |= {"depths": [], "shapes": [], "queries": True, "cut": options.cut}
            write_json(staging / name / MANIFEST_FILE, manifest)
            manifest = read_json(staging / name / MANIFEST_FILE)
            manifests = read_manifests(folder) | {name: manifest}
            write_text(staging / CARD_FILE, dataset_card(manifests))
            if needs_notices(manifests):
                shutil.copy(NOTICES, staging)
            if edited is not None:  # Unless its header lists a configuration, `datasets` cannot open that.
                write_text(folder.path / CARD_FILE, dataset_card(manifests, card_configs(edited), edited))
    return manifest


def _own_splits(options: DatasetOptions) -> dict[str, TaskSource]:
    """Divide the user's tasks among the splits by their goals, cut them if asked, and return the sources.

    A task without a query is refused. A split that gets no task is left out.
    """
    whole = TaskOptions(options.tasks, options.queries, cut=None if options.tasks else options.cut)
    splits = defaultdict(list)
    for task in whole.source().kinds:
        if not (isinstance(task, Task) and task.query):
            raise InputError(
                "a dataset of your own needs queries, or Python source, since it is split by their goals."
            )
        splits[split_of_goal(task)].append(task)
    return {
        split: TaskOptions(splits[split], cut=options.cut).source() for split in SPLITS if split in splits
    }


def _config_name(name: str | None, played_by: JsonObject | None) -> str:
    """Return the configuration's name: `name` if given, or else `trajectories-MODEL`, or else `tasks`.

    A name that is too long or has unusual characters is refused.
    """
    if not name and played_by:
        name = "trajectories-" + re.sub(r"[^\w.-]+", "-", played_by["name"], flags=re.ASCII)[:60]
    if name and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise InputError(
            f"config_name {name!r} must be up to 80 letters, digits, dots, dashes or underscores."
        )
    return name or "tasks"


class _Recorder(NamedTuple):
    """An agent that plays tasks, and turns its episodes into rows."""

    agent: Agent
    interface: Interface
    options: DatasetOptions

    def describe(self) -> JsonObject:
        """Return the manifest's `played_by`: the agent's public name and its settings."""
        description = self.agent.describe()
        return {
            "name": public_name(self.agent.name, description),
            **description,
            "interface": self.interface.name,
            "only_solved": self.options.only_solved,
        }

    def rows(self, tasks: dict[int, Task], outcomes: Counter[str]) -> Iterator[tuple[Task, JsonObject]]:
        """Play tasks, given by their index, and yield each that is kept with its trajectory's columns.

        Every episode is counted in `outcomes`. Unscored ones, such as outages, are not kept, nor are lost
        ones with `only_solved`.
        """
        for task in tasks.values():
            refuse_control_tokens(task)
            self.agent.check(task)
            self.agent.check_size(task)
        episodes = (
            (index, Episode(task, Stream("play", self.options.seed, index), interface=self.interface))
            for index, task in tasks.items()
        )
        for _, episode in sorted(play_episodes(self.agent, episodes), key=lambda pair: pair[0]):
            outcomes[str(episode.outcome)] += 1
            if episode.reward or not (self.options.only_solved or episode.outcome in UNSCORED):
                columns = {
                    "messages": _json_texts(conversation(episode, plain=False)),
                    "tools": _json_texts(episode.interface.tools(episode.task.k)),
                    "outcome": str(episode.outcome),
                    "reward": episode.reward,
                }
                yield episode.task, columns


def _load_recorder(options: DatasetOptions, settings: JsonObject, sample: Task) -> _Recorder | None:
    """Return the recorder of `options.model`, loaded with `settings` if need be, or None without a model.

    It plays all tasks in the agent's interface for the `sample`.
    """
    agent = options.model
    if agent is None or isinstance(agent, Agent):
        AgentOptions(**settings).warn_unused((), "a dataset that loads no model")
    else:
        agent = load_agent(agent, k=sample.k, **settings)
    return _Recorder(agent, agent.interface_for(sample), options) if agent else None


def _json_texts(items: Iterable[object]) -> list[str]:
    """Return each item as JSON text, which is how a JSON column stores it."""
    return [well_formed(json.dumps(item, ensure_ascii=False)) for item in items]


def _write_split(
    path: Path, tasks: Iterable[Task], recorder: _Recorder | None, advance: Callable[[int], None]
) -> JsonObject | None:
    """Write tasks, or the recorder's trajectories on them, to a Parquet file, and return its summary.

    With no rows, it leaves no file and returns None. `advance` is told how many more tasks are done.
    """
    schema = pa.schema(_TRAJECTORY_FEATURES if recorder else TASK_FEATURES)
    fingerprints = benchmark.Fingerprints()
    outcomes = Counter[str]()
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in _row_groups(tasks):
            rows = recorder.rows(group, outcomes) if recorder else ((task, {}) for task in group.values())
            records = []
            for task, extra in rows:
                fingerprints.add(task)
                records.append(task_record(task) | extra)
            if records:
                columns = {name: [record.get(name) for record in records] for name in schema.names}
                writer.write_table(pa.table(columns).cast(schema))
            advance(len(group))
    if not fingerprints.counts:
        path.unlink()
        return None
    summary = {"rows": sum(fingerprints.counts.values()), "fingerprint": fingerprints.overall()}
    return summary | {"outcomes": outcomes} if recorder else summary


def _row_groups(tasks: Iterable[Task]) -> Iterator[dict[int, Task]]:
    """Yield tasks by their index, in groups that are small enough to hold in memory."""
    group, nodes = {}, 0
    for index, task in enumerate(tasks):
        group[index] = task
        nodes += len(task.names)
        if nodes >= NODES_PER_ROW_GROUP:
            yield group
            group, nodes = {}, 0
    if group:
        yield group


def config_files(name: str, splits: Iterable[str]) -> list[str]:
    """Return the paths of a configuration's manifest and splits, relative to the dataset's folder."""
    return [f"{name}/{MANIFEST_FILE}", *(f"{name}/{split}.parquet" for split in splits)]


def read_manifests(folder: OutputFolder) -> Manifests:
    """Return the manifests of a dataset folder, in the order of its card: the first is the default."""
    names = [path.partition("/")[0] for path in folder.written(f"*/{MANIFEST_FILE}")]
    card = folder.path / CARD_FILE
    listed = card_configs(read_card(card)) if names and card.is_file() else []
    ordered = [*(config["config_name"] for config in listed), *names]
    return {name: read_json(folder.path / name / MANIFEST_FILE) for name in ordered if name in names}


def needs_notices(manifests: Manifests) -> bool:
    """Return whether a dataset may hold third-party text: any but drawn trees in the interface `updown`."""
    return any(
        manifest.get("queries") or (manifest["played_by"] or {}).get("interface", "updown") != "updown"
        for manifest in manifests.values()
    )


def edited_card(folder: OutputFolder) -> str | None:
    """Return a dataset folder's card if the user has changed it, and otherwise None.

    A README.md in a folder that holds no dataset of ours is refused.
    """
    card = folder.path / CARD_FILE
    if not card.exists() or folder.ours(CARD_FILE):
        return None
    if not read_manifests(folder):
        raise InputError(f"{card} is not a dataset card of ours; move it, or choose another output_dir.")
    return read_card(card)


def dataset_card(manifests: Manifests, existing: Sequence[JsonObject] = (), edited: str | None = None) -> str:
    """Return the text of a dataset's card, whose header lists these configurations, the first as default.

    The `existing` ones of an earlier card keep their places. Of an `edited` card, only that list changes.
    """
    by_name = {config["config_name"]: dict(config) for config in existing}
    for name, manifest in manifests.items():
        by_name[name] = {
            "config_name": name,
            # `datasets` keys its cache by this header, so the header must change whenever the rows do.
            "description": f"build {hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16]}",
            "data_files": [
                {"split": split, "path": f"{name}/{split}.parquet"} for split in manifest["splits"]
            ],
        }
    configs = list(by_name.values())
    configs[0]["default"] = True
    if edited is not None:
        card = RepoCard(edited)
        card.data["configs"] = configs
        return edited if configs == card_configs(edited) else str(card)
    is_drawn = not any(manifest.get("queries") for manifest in manifests.values())
    header = CardData(
        license=LICENSE if is_drawn else "other",
        task_categories=[RL_TAG],
        pretty_name="tree-tasks",
        tags=[*TAGS, "synthetic"] if is_drawn else TAGS,
        configs=configs,
    )
    return render_card(
        "dataset.md", header, manifests=list(manifests.values()), has_notices=needs_notices(manifests)
    )
