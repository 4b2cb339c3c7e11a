"""Model and dataset cards, filled from a folder's own files. What was not measured is left out."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from datasets import DatasetInfo, Features
from datasets.info import DatasetInfosDict
from huggingface_hub import (
    CardData,
    DatasetCard,
    DatasetCardData,
    ModelCard,
    ModelCardData,
    RepoCard,
    SpaceCard,
    SpaceCardData,
)
from jinja2 import Template

from agents import run_folder
from agents.circuits.report import CIRCUIT_FILE, FIGURES
from agents.evaluation import journal
from agents.evaluation.report import cells, columns_of, legend_of
from agents.evaluation.schema import Results, read_results
from agents.families.config import AgentConfig
from agents.reporting.markup import as_markdown, markdown_table
from agents.run_folder import RunRecord
from hub_cards.features import TRANSCRIPT_FEATURES, TREE_FEATURES
from hub_cards.local_paths import public_recipe, public_results
from hub_cards.manifest import MANIFEST_FILE, Manifest, read_manifest
from tree_tasks.errors import InputError, first_line
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.public import PUBLIC
from tree_tasks.storage.files import JsonObject, read_json
from tree_tasks.storage.folders import CARD_FILE, OutputFolder
from tree_tasks.text.messages import rules_text, tool_schemas

TEMPLATES = Path(__file__).parent / "templates"
LICENSE = "apache-2.0"
RL = "reinforcement-learning"
TAGS = ["tree-tasks", "tree-search", RL, "arxiv:2606.00183"]
HERE = 'repo_id = "."'
"""How a card's snippet names its own folder. Publishing puts the repository's id there."""


def _table(results: Results) -> str:
    table = markdown_table(columns_of(results), map(cells, results["rows"]))
    return f"{table}\n\n{legend_of(results)}"


def _render(card_class: type[RepoCard], data: CardData, template: str, **values: Any) -> str:
    citation = (TEMPLATES / "citation.md").read_text(encoding="utf-8")
    card = card_class.from_template(
        data,
        template_path=str(TEMPLATES / template),
        here=HERE,
        citation=citation,
        text=as_markdown,
        **values,
    )
    return re.sub(r"\n{3,}", "\n\n", str(card)).rstrip() + "\n"


def _optional(path: Path) -> JsonObject | None:
    return read_json(path) if path.is_file() else None


def current_parts(folder: Path) -> set[str]:
    return {
        part for part in (run_folder.EVALUATION, run_folder.ANALYSIS) if run_folder.is_current(folder, part)
    }


def model_card(folder: Path, run: RunRecord | None = None) -> str:
    """`run` stands in for a run.json that is yet to be written."""
    config = read_json(folder / "config.json")
    agent = AgentConfig.saved_in(folder)
    assert agent is not None
    kind = agent.family
    evaluation = folder / run_folder.EVALUATION
    if run is None and (folder / run_folder.RUN_FILE).is_file():
        run = run_folder.read_run(folder)
    parts = current_parts(folder)
    results = public_results(read_results(evaluation)) if run_folder.EVALUATION in parts else None
    recipe = public_recipe(run["recipe"]) if run else {}
    stages = agent.history
    trainers = {stage["trainer"] for stage in stages}
    base = recipe.get("model_name_or_path") if "model_revision" in recipe else None
    original = next(filter(None, (stage["base_model"] for stage in stages)), base)
    inherited = {
        "license": "other",
        "license_name": "that-of-the-base-model",
        "license_link": original and f"https://huggingface.co/{original}",
    }
    stock = kind.stock
    tags = [tag for tag in TAGS if tag != RL or trainers & {"PPO", "GRPO"}]
    methods = [
        tag
        for trainer, tag in (("imitation", "sft"), ("PPO", "ppo"), ("GRPO", "grpo"))
        if trainer in trainers
    ]
    data = ModelCardData(
        **({"license": kind.license} if kind.license else inherited),
        base_model=base or original,
        library_name="transformers" if stock else None,
        pipeline_tag="text-generation" if stock else RL,
        tags=[*tags, "trl", *methods] if methods else tags,
    )
    rules = agent.prompt.get("rules") or rules_text(agent.k)
    snippet = "use-interface.md" if agent.prompt else "use.md"
    use = Template(
        (TEMPLATES / snippet).read_text(encoding="utf-8")
    ).render(
        text=as_markdown,
        built_in=agent.interface in INTERFACES,
        agent=agent,
        here=HERE,
        rules=rules,
        tools=json.dumps(tool_schemas(agent.k)),  # Jinja's tojson sorts keys, which changes the prompt.
        depth=min(max(recipe.get("depths", [1])), 2),
        pool=agent.name_pool or recipe.get("name_pool", NAME_POOL),
        remote_code="auto_map" in config,
        served=stock and "response_template" in (_optional(folder / "tokenizer_config.json") or {}),
        transformers=".".join(version("transformers").split(".")[:2]),
    )
    return _render(
        ModelCard,
        data,
        "model.md",
        agent=agent,
        kind=kind,
        earlier=stages[:-1] if run else stages,
        imitating=stages[-1]["trainer"] == "imitation" if stages else agent.imitation,
        run=run,
        recipe=recipe,
        recipe_yaml=run_folder.recipe_yaml(recipe).replace("```", "'''"),
        results=results,
        table=results and _table(results),
        rules=rules,
        use=use,
        circuit=run_folder.ANALYSIS in parts and read_json(folder / run_folder.ANALYSIS / CIRCUIT_FILE),
        curve=run_folder.CURVE_FILE if (folder / run_folder.CURVE_FILE).is_file() else None,
        figures=[
            f"{run_folder.ANALYSIS}/{name}"
            for name in FIGURES
            if (folder / run_folder.ANALYSIS / name).is_file()
        ],
    )


def space_card(name: str, origin: str, *, on_hub: bool) -> str:
    data = SpaceCardData(
        title="A transformer that searches",
        sdk="static",
        app_file="index.html",
        license=LICENSE,
        models=[name] if on_hub else None,
        tags=[tag for tag in TAGS if tag != RL],
    )
    return _render(SpaceCard, data, "space.md", name=name, origin=origin)


def local_configs(folder: OutputFolder) -> list[Manifest]:
    """The manifests of a dataset folder, in the order of its card: the first is the default."""
    found = {
        name.partition("/")[0]: read_manifest(folder.path / name)
        for name in folder.written(f"*/{MANIFEST_FILE}")
    }
    card = folder.path / CARD_FILE
    listed = (
        [config["config_name"] for config in card_configs(read_card(card))]
        if found and card.is_file()
        else []
    )
    return [found[name] for name in dict.fromkeys([*listed, *found]) if name in found]


def read_card(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        card_configs(text)
    except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(
            f"cannot read the card {path}: {first_line(error)}; mend it, or delete it."
        ) from None
    return text


def edited_dataset_card(folder: OutputFolder) -> str | None:
    """The folder's card, if the user has changed it."""
    card = folder.path / CARD_FILE
    manifests = local_configs(folder)
    if not card.exists() or folder.ours(CARD_FILE):
        return None
    if not manifests:
        raise InputError(f"{card} is not a dataset card of ours; move it, or choose another output_dir.")
    return read_card(card)


def card_configs(card: str) -> list[JsonObject]:
    configs = DatasetCard(card).data.get("configs") or []
    return sorted(configs, key=lambda config: not config.get("default"))


def dataset_card(
    manifests: Sequence[Manifest], existing: Sequence[JsonObject] = (), *, edited: str | None = None
) -> str:
    """`existing` configurations keep their places. Of an `edited` card, only that list changes."""
    configs = {config["config_name"]: dict(config) for config in existing}
    for manifest in manifests:
        name = manifest["config_name"]
        configs[name] = {
            "config_name": name,
            # `datasets` keys its cache by this header, so the header must change whenever the rows do.
            "description": f"build {hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16]}",
            "data_files": [
                {"split": split, "path": f"{name}/{split}.parquet"} for split in manifest["splits"]
            ],
        }
    listed = list(configs.values())
    listed[0]["default"] = True
    if edited is not None:
        card = DatasetCard(edited)
        card.data["configs"] = listed
        return edited if listed == card_configs(edited) else str(card)
    is_drawn = not any(manifest.get("queries") for manifest in manifests)
    data = DatasetCardData(
        license=LICENSE if is_drawn else "other",
        pretty_name="tree-tasks",
        task_categories=[RL],
        tags=[*TAGS, "synthetic"] if is_drawn else TAGS,
        configs=listed,
    )
    return _render(DatasetCard, data, "dataset.md", manifests=manifests)


def results_card(results: Results) -> str:
    tables = {"default": (journal.FILE, TRANSCRIPT_FEATURES), "trees": (journal.TREES_FILE, TREE_FEATURES)}
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": path}]}
        for name, (path, _) in tables.items()
    ]
    license = "other" if results.get("queries") else LICENSE
    data = DatasetCardData(license=license, pretty_name="tree-tasks evaluation", tags=TAGS, configs=configs)
    # A large file is read in blocks, and the first may hold only empty lists and nulls to guess types from.
    infos = {
        name: DatasetInfo(config_name=name, features=Features(columns))
        for name, (_, columns) in tables.items()
    }
    DatasetInfosDict(infos).to_dataset_card_data(data)
    groups = {row.get("task_group", "").partition(",")[0] for row in results["rows"]}
    credits = [public.credit for name, public in PUBLIC.items() if name in groups]
    return _render(DatasetCard, data, "results.md", results=results, credits=credits, table=_table(results))
