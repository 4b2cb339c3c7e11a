"""Cards, filled from a folder's own files. What was not measured is left out."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import yaml
from huggingface_hub import CardData, RepoCard
from jinja2 import Environment, PackageLoader

from agents import run_folder
from agents.evaluation.report import results_table
from agents.evaluation.results import read_results
from agents.families.config import AgentConfig
from agents.reporting.tables import escape_markdown
from agents.run_folder import ANALYSIS, CIRCUIT_FIGURES, EVALUATION
from hub_cards.local_paths import public_recipe, public_results
from tree_tasks import InputError, rules_text, tool_schemas
from tree_tasks.errors import first_line
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import INTERFACES
from tree_tasks.storage.files import JsonObject, read_json

LICENSE = "apache-2.0"
RL_TAG = "reinforcement-learning"
TAGS = ["tree-tasks", "tree-search", RL_TAG, "arxiv:2606.00183"]
TAGS_WITHOUT_RL = [tag for tag in TAGS if tag != RL_TAG]
HERE = 'repo_id = "."'
"""How a card's code names its own folder. Publishing puts the repository's id there."""
NOTICES = Path(__file__).parents[1] / "tree_tasks" / "THIRD_PARTY_NOTICES.txt"
"""It goes with all that may hold text of WordNet, CWE or Django, since a cut or a file hides the source."""
_TEMPLATES = Environment(loader=PackageLoader("hub_cards"))
_TRAINER_TAGS = {"imitation": "sft", "PPO": "ppo", "GRPO": "grpo"}


def render_card(template: str, header: CardData, **values: object) -> str:
    """Fill in a Jinja template from `templates/` with a YAML header and `values`, and return the card.

    In the template, `text()` escapes Markdown.
    """
    card = _TEMPLATES.get_template(template).render(values, card_data=header, here=HERE, text=escape_markdown)
    return re.sub(r"\n{3,}", "\n\n", card).rstrip() + "\n"


def read_card(path: Path) -> str:
    """Return a card's text, and refuse one whose header cannot be read."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        card_configs(text)
    except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise InputError(
            f"cannot read the card {path}: {first_line(error)}; mend it, or delete it."
        ) from None
    return text


def card_configs(card: str) -> list[JsonObject]:
    """Return the dataset configurations that a card's header lists, the default one first."""
    configs = RepoCard(card).data.get("configs") or []
    return sorted(configs, key=lambda config: not config.get("default"))


def model_card(folder: Path, run: run_folder.RunRecord | None = None) -> str:
    """Return the text of a model card for the model in a folder, with its recipe and any current results.

    `run` stands in for a run.json that is yet to be written. Of a model that was trained elsewhere, the card
    has only the results.
    """
    saved = AgentConfig.saved_in(folder)
    agent = saved or AgentConfig(k=3)
    if saved and run is None and (folder / run_folder.RUN_FILE).is_file():
        run = run_folder.read_run(folder)
    recipe = public_recipe(run["recipe"]) if run else {}
    results = circuit = None
    if run_folder.is_current(folder, EVALUATION):
        results = public_results(read_results(folder / EVALUATION))
    if run_folder.is_current(folder, ANALYSIS):
        circuit = read_json(folder / ANALYSIS / run_folder.CIRCUIT_FILE)
    tokenizer = folder / "tokenizer_config.json"
    return render_card(
        "model.md" if saved else "other-model.md",
        _model_header(agent),
        agent=agent,
        config=read_json(folder / "config.json"),
        from_reward_alone=_is_from_reward_alone(agent, recipe),
        run=run,
        recipe=recipe,
        recipe_yaml=run_folder.recipe_yaml(recipe).replace("```", "'''"),
        results=results,
        table=results_table(results).markdown() if results else None,
        circuit=circuit,
        has_curve=(folder / run_folder.CURVE_FILE).is_file(),
        figures=[f"{ANALYSIS}/{name}" for name in CIRCUIT_FIGURES if (folder / ANALYSIS / name).is_file()],
        # The rest is for the code that shows how to use the agent.
        rules=agent.prompt.get("rules") or rules_text(agent.k),
        tools=json.dumps(tool_schemas(agent.k)),  # Jinja's tojson sorts keys, which changes the prompt.
        built_in=agent.interface in INTERFACES,
        depth=min(max(recipe.get("depths", [1])), 2),
        pool=agent.name_pool or recipe.get("name_pool", NAME_POOL),
        served=agent.family.stock_architecture
        and tokenizer.is_file()
        and "response_template" in read_json(tokenizer),
        transformers=".".join(version("transformers").split(".")[:2]),
    )


def _is_from_reward_alone(agent: AgentConfig, recipe: JsonObject) -> bool:
    """Return whether this one run made the model from nothing, by PPO with the usual reward and no base.

    A model that a run loaded never counts, since other tools may have trained it and left no record.
    """
    return "architecture" in recipe and not (recipe.get("base_steps") or agent.departures())


def _model_header(agent: AgentConfig) -> CardData:
    """Return a model card's metadata: its base model, library, licence, pipeline and tags.

    A kind of model that states no licence gets "other", with a link to the original model.
    """
    bases = [stage["base_model"] for stage in agent.history if stage["base_model"]]
    trainers = {stage["trainer"] for stage in agent.history}
    tags = TAGS if trainers & {"PPO", "GRPO"} else TAGS_WITHOUT_RL
    methods = [tag for trainer, tag in _TRAINER_TAGS.items() if trainer in trainers]
    family = agent.family
    return CardData(
        base_model=bases[-1] if bases else None,
        library_name="transformers" if family.stock_architecture else None,
        license=family.license or "other",
        license_name=None if family.license else "that-of-the-base-model",
        license_link=f"https://huggingface.co/{bases[0]}" if bases and not family.license else None,
        pipeline_tag="text-generation" if family.stock_architecture else RL_TAG,
        tags=[*tags, "trl", *methods] if methods else tags,
    )
