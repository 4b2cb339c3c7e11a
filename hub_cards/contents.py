"""What goes up for each kind of folder: a fixed list of files, cleaned of local paths."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from datasets import DatasetInfo, Features
from datasets.info import DatasetInfosDict
from huggingface_hub import DatasetCardData, RepoCard

from agents.evaluation import transcripts
from agents.evaluation.report import REPORT_FILE, results_table, write_report
from agents.evaluation.results import RESULTS_FILE, Results, read_results
from hub_cards import cards, dataset
from hub_cards.demo import ANIMATION_FILE, PAGE_FILE, PAGE_MARKER
from hub_cards.export import AGENT_FILES, Files, agent_files, json_bytes, merged
from hub_cards.leaderboard import SCORES_FILE, benchmark_files
from hub_cards.local_paths import public_names, public_results
from tree_tasks import InputError
from tree_tasks.storage.files import JsonObject, damage
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder

_TEXT, _INTEGER = pa.string(), pa.int64()
TRANSCRIPT_FEATURES = {
    **dict.fromkeys("model interface outcome detail tree query task_group memory".split(), _TEXT),
    **dict.fromkeys("format_version index number goal prompt_tokens reply_tokens".split(), _INTEGER),
    **dict.fromkeys("canonical_replies cached_tokens reasoning_tokens".split(), _INTEGER),
    **dict.fromkeys("actions nodes observations calls".split(), pa.list_(_INTEGER)),
    **dict.fromkeys("errors replies reasoning texts served_by".split(), pa.list_(_TEXT)),
    "lenient": pa.bool_(),
}
_OF_EPISODE = ("goal", "query", "task_group")
_TREE_FEATURES = {"id": _TEXT, "name_seed": _INTEGER} | {
    name: feature for name, feature in dataset.TASK_FEATURES.items() if name not in _OF_EPISODE
}


class Contents(NamedTuple):
    """What one commit publishes."""

    kind: str
    """`agent`, `dataset`, `results` or `playground`."""
    repo_type: str
    files: Files
    replaces: Sequence[str] = ()
    """Patterns of files in the repository that are out of date unless they are in `files`."""


def gather(folder: Path, scratch: Path) -> Contents:
    """Return what to publish of a folder that holds an agent, a dataset, results or a playground.

    Any other folder is refused. Large files that must be rewritten go into `scratch`.
    """
    folder = merged(folder, scratch)
    page = folder / PAGE_FILE
    if (folder / "config.json").is_file():
        return Contents("agent", "model", agent_files(folder), (*AGENT_FILES, SCORES_FILE))
    if manifests := dataset.read_manifests(OutputFolder(folder, "dataset")):
        replaces = [f"{name}/*.parquet" for name in manifests]
        files = _data_files(folder, manifests) | dataset_descriptions(folder, [], {})
        if dataset.needs_notices(manifests):
            files[cards.NOTICES.name] = cards.NOTICES
        return Contents("dataset", "dataset", files, replaces)
    if (folder / RESULTS_FILE).is_file() and (folder / transcripts.TRANSCRIPTS_FILE).is_file():
        return Contents("results", "dataset", _results_files(folder, scratch))
    if page.is_file() and PAGE_MARKER.encode() in page.read_bytes():
        return Contents("playground", "space", _playground_files(folder))
    raise InputError(
        f"{folder} is not an agent, a dataset, results or a playground; give a command's output_dir."
    )


def _data_files(folder: Path, manifests: dataset.Manifests) -> Files:
    """Return a dataset's manifests and Parquet files, and refuse if one is missing or damaged."""
    files: Files = {}
    for config, manifest in manifests.items():
        for name in dataset.config_files(config, manifest["splits"]):
            if problem := damage(folder / name):
                raise InputError(f"{folder / name} is {problem}; delete it, and build the dataset again.")
            files[name] = folder / name
    return files


def dataset_descriptions(
    folder: Path, remote_configs: list[JsonObject], remote_manifests: dataset.Manifests
) -> Files:
    """Return the eval.yaml and the card for a dataset's configurations and those already on the Hub.

    A local configuration replaces a remote one of its name. With no leaderboards, there is no eval.yaml.
    """
    local = OutputFolder(folder, "dataset")
    manifests = remote_manifests | dataset.read_manifests(local)
    card = dataset.dataset_card(manifests, remote_configs, dataset.edited_card(local))
    return {**benchmark_files(manifests), CARD_FILE: card.encode()}


def _playground_files(folder: Path) -> Files:
    """Return a playground's page, animation and card.

    The card is README.md, or else README.new.md. It is an error if neither has `sdk: static`.
    """
    for path in filter(Path.is_file, (folder / CARD_FILE, folder / SPARE_CARD_FILE)):
        card = cards.read_card(path)
        if RepoCard(card).data.get("sdk") == "static":
            files = {name: folder / name for name in (PAGE_FILE, ANIMATION_FILE) if (folder / name).is_file()}
            return {**files, CARD_FILE: card.encode()}
    raise InputError(
        f"{folder / CARD_FILE} needs `sdk: static` in its header; add that, or make the demo again."
    )


def _results_files(folder: Path, scratch: Path) -> Files:
    """Return an evaluation's files to publish: results, report, episodes, card and third-party notices.

    Models get their public names, and servers' error texts are dropped. Large files are written in `scratch`.
    """
    stored = read_results(folder)
    results, names = public_results(stored), public_names(stored["models"])
    episodes = (  # The detail is a server's error text, which can hold its paths.
        transcripts.StoredEpisode(
            episode.record | {"model": names[episode.model], "detail": None}, episode.task
        )
        for episode in transcripts.read_episodes(folder)
    )
    transcripts.write_episodes(scratch, episodes)
    write_report(scratch / REPORT_FILE, results, transcripts.read_episodes(scratch))
    files = {name: scratch / name for name in (*transcripts.EPISODE_FILES, REPORT_FILE)}
    return {
        **files,
        RESULTS_FILE: json_bytes(results),
        CARD_FILE: _results_card(results).encode(),
        cards.NOTICES.name: cards.NOTICES,
    }


def _results_card(results: Results) -> str:
    """Return the card of an evaluation, with which `load_dataset` opens its transcripts and trees."""
    tables = {
        "default": (transcripts.TRANSCRIPTS_FILE, TRANSCRIPT_FEATURES),
        "trees": (transcripts.TREES_FILE, _TREE_FEATURES),
    }
    configs, infos = [], DatasetInfosDict()
    for name, (path, features) in tables.items():
        configs.append({"config_name": name, "data_files": [{"split": "test", "path": path}]})
        # A large file is read in blocks, and the first may hold only nulls to guess the types from.
        infos[name] = DatasetInfo(config_name=name, features=Features.from_arrow_schema(pa.schema(features)))
    license = "other" if results.get("queries") else cards.LICENSE
    header = DatasetCardData(
        license=license, pretty_name="tree-tasks evaluation", tags=cards.TAGS, configs=configs
    )
    infos.to_dataset_card_data(header)
    table = results_table(results).markdown()
    return cards.render_card("results.md", header, results=results, table=table)
