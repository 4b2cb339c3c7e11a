"""Building `datasets` datasets of tasks or trajectories, streamed into Parquet."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features

from agents import Agent, AgentOptions, load_agent
from agents.evaluation.playing import play_episodes
from hub_cards.cards import card_configs, dataset_card, edited_dataset_card, local_configs
from hub_cards.features import TASK_FEATURES, TRAJECTORY_FEATURES
from hub_cards.local_paths import public_name
from hub_cards.manifest import MANIFEST_FILE, Manifest, SplitSummary, read_manifest
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.errors import InputError, require_at_least, require_at_most
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UNSCORED
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import NAME_POOL, SPLITS, Task
from tree_tasks.interfaces.base import Interface
from tree_tasks.sources import benchmark
from tree_tasks.sources.picking import DrawnTasks, TaskOptions, TaskSource
from tree_tasks.sources.queries import split_of_goal
from tree_tasks.sources.records import task_record
from tree_tasks.sources.task_files import FilePath, TaskInput
from tree_tasks.storage.files import (
    JsonObject,
    library_versions,
    well_formed,
    write_json,
    write_text,
)
from tree_tasks.storage.folders import CARD_FILE, OutputFolder
from tree_tasks.text.prompts import conversation

NODES_PER_ROW_GROUP = 30_000


class _Player(NamedTuple):
    agent: Agent
    interface: Interface
    seed: int
    only_solved: bool


def build_dataset(
    output_dir: str | os.PathLike[str],
    *,
    depths: Sequence[int] | None = None,
    shape: str | Sequence[str] | None = None,
    k: int | None = None,
    goal_prior: Sequence[float] | None = None,
    name_pool: int = NAME_POOL,
    tasks: TaskInput | None = None,
    queries: FilePath | None = None,
    cut: Sequence[int] | None = None,
    train: int = benchmark.SPLIT_SIZES["train"],
    validation: int = benchmark.SPLIT_SIZES["validation"],
    test: int = benchmark.SPLIT_SIZES["test"],
    seed: int = benchmark.SEED,
    model: str | os.PathLike[str] | Agent | None = None,
    only_solved: bool = False,
    config_name: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Manifest:
    """Add one configuration to a dataset folder, and return its manifest.

    The defaults build the fixed benchmark. Split sizes count tasks for each depth and shape.
    With `tasks`, rows are those of a hierarchy with queries, and no goal is in two splits.
    With `model`, rows also hold its trajectories; `options` are the fields of `AgentOptions`.
    """
    sizes = {"train": train, "validation": validation, "test": test}
    require_at_least(0, **sizes)
    require_at_most(benchmark.MAX_TASKS, **sizes)
    if not any(sizes.values()):
        raise InputError("train, validation and test are all 0; ask for at least one task.")
    if only_solved and model is None:
        raise InputError("only_solved selects trajectories, so it needs a model.")
    depths = depths or (benchmark.DEPTHS if model is None else (1, 2))
    families = benchmark.families_of(depths, shape or benchmark.SHAPES, k, goal_prior, name_pool)
    k = families[0].k
    sources: dict[str, TaskSource] = {split: DrawnTasks(families, split) for split in sizes}
    is_own = any(each is not None for each in (tasks, queries, cut))
    if is_own:
        sources = _own_splits(tasks, queries, cut)
    if model is None or isinstance(model, Agent):
        AgentOptions(**options).warn_unused((), "a dataset that loads no model")
    agent = model if model is None or isinstance(model, Agent) else load_agent(model, k=k, **options)
    played_by = None
    if agent:
        interface = agent.interface if options.get("interface") else agent.interface_for(queries=is_own)
        played_by = {
            "name": public_name(agent.name, agent.describe()),
            **agent.describe(),
            "interface": interface.name,
            "only_solved": only_solved,
        }
    name = config_name or (
        "trajectories-" + re.sub(r"[^\w.-]+", "-", played_by["name"], flags=re.ASCII)[:60]
        if played_by
        else "tasks"
    )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,79}", name):
        raise InputError(
            f"config_name {name!r} must be up to 80 letters, digits, dots, dashes or underscores."
        )

    folder = OutputFolder(output_dir, "dataset")
    folder.require_free(
        *(f"{name}/{file}" for file in (MANIFEST_FILE, *(f"{split}.parquet" for split in sizes)))
    )
    with folder.claim():
        if folder.ours(f"{name}/*") and not overwrite:
            raise InputError(
                f"{folder.path / name} exists; choose another output_dir or config_name, or pass --overwrite."
            )
        edited = edited_dataset_card(folder)

        with folder.writing(f"{name}/*") as staging, progress_bar(quiet=quiet) as bar:
            (partial := staging / name).mkdir()
            line = bar.add_task(name, total=None if is_own else sum(sizes.values()) * len(families))
            splits = {}
            for split, source in sources.items():
                summary = _write_split(
                    partial / f"{split}.parquet",
                    source.fixed(sizes[split], seed),
                    _Player(agent, interface, seed, only_solved) if agent else None,
                    lambda count: bar.advance(line, count),
                )
                if summary["rows"]:
                    splits[split] = summary
            if not splits:
                raise InputError("no trajectory was kept: the model solved no task, or its endpoint failed.")
            is_benchmark = (
                sizes == benchmark.SPLIT_SIZES
                and "test" in splits
                and splits["test"]["fingerprint"] == benchmark.FINGERPRINT
            )
            manifest: Manifest = {
                "config_name": name,
                "benchmark": benchmark.VERSION if is_benchmark else None,
                "depths": list(dict.fromkeys(depths)),
                "shapes": list(dict.fromkeys(family.shape for family in families)),
                "k": k,
                "goal_prior": families[0].goal_prior,
                "name_pool": name_pool,
                "seed": seed,
                "played_by": played_by,
                "splits": splits,
                "versions": library_versions(),
            }
            if is_own:
                manifest |= {"depths": [], "shapes": [], "queries": True, "cut": list(cut) if cut else None}
            write_json(partial / MANIFEST_FILE, manifest)
        manifests = local_configs(folder)
        folder.write_card(dataset_card(manifests))
        if edited is not None:  # Unless its header lists a configuration, `datasets` cannot open that.
            write_text(folder.path / CARD_FILE, dataset_card(manifests, card_configs(edited), edited=edited))
    return read_manifest(folder.path / name / MANIFEST_FILE)


def _own_splits(
    tasks: TaskInput | None, queries: FilePath | None, cut: Sequence[int] | None
) -> dict[str, TaskSource]:
    given = TaskOptions(tasks, queries=queries, cut=None if tasks else cut).source().kinds
    splits = defaultdict(list)
    for task in given:
        if not (isinstance(task, Task) and task.query):
            raise InputError(
                "a dataset of your own needs queries, or Python source, since it is split by their goals."
            )
        splits[split_of_goal(task)].append(task)
    return {split: TaskOptions(splits[split], cut=cut).source() for split in SPLITS if split in splits}


def _write_split(
    path: Path,
    tasks: Iterator[Task],
    player: _Player | None,
    advance: Callable[[int], None],
) -> SplitSummary:
    features = Features(TRAJECTORY_FEATURES if player else TASK_FEATURES)
    fingerprints = benchmark.Fingerprints()
    outcomes = Counter[str]()
    written = 0
    with pq.ParquetWriter(path, features.arrow_schema, compression="zstd") as writer:
        for group in _groups(enumerate(tasks)):
            rows = _trajectories(player, group, outcomes) if player else [(task, {}) for _, task in group]
            records = [{**task_record(task), **extra} for task, extra in rows]
            if records:
                writer.write_table(
                    pa.table(
                        {name: _column(records, name, features) for name in features}, features.arrow_schema
                    )
                )
            for task, _ in rows:
                fingerprints.add(task)
            written += len(rows)
            advance(len(group))
    if not written:
        path.unlink()
    summary = SplitSummary(rows=written, fingerprint=fingerprints.overall())
    if player:
        summary["outcomes"] = dict(outcomes)
    return summary


def _column(records: list[JsonObject], name: str, features: Features) -> pa.Array:
    kind = features.arrow_schema.field(name).type
    if name in ("messages", "tools"):
        return pa.array(
            [
                [well_formed(json.dumps(item, ensure_ascii=False)) for item in record[name]]
                for record in records
            ]
        ).cast(kind)
    return pa.array([record.get(name) for record in records], kind)


def _groups(tasks: Iterable[tuple[int, Task]]) -> Iterator[list[tuple[int, Task]]]:
    group: list[tuple[int, Task]] = []
    nodes = 0
    for index, task in tasks:
        group.append((index, task))
        nodes += len(task.names)
        if nodes >= NODES_PER_ROW_GROUP:
            yield group
            group = []
            nodes = 0
    if group:
        yield group


def _trajectories(
    player: _Player, tasks: list[tuple[int, Task]], outcomes: Counter[str]
) -> list[tuple[Task, JsonObject]]:
    """Counts every outcome, but leaves out episodes that an outage or a limit ended, and not the model."""
    agent, interface, seed, only_solved = player
    for _, task in tasks:
        agent.check(task)
    rows = []
    games = (
        (index, Episode(task, Stream("play", seed, index), interface=interface)) for index, task in tasks
    )
    for _, episode in sorted(play_episodes(agent, games), key=lambda pair: pair[0]):
        outcomes[str(episode.outcome)] += 1
        if episode.reward or not (only_solved or episode.outcome in UNSCORED):
            messages = conversation(episode, plain=False)
            chat = {"messages": messages, "tools": episode.interface.tools(episode.task.k)}
            rows.append((episode.task, chat | {"outcome": str(episode.outcome), "reward": episode.reward}))
    return rows
