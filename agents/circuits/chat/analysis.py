"""The analysis of a chat agent, from the loaded model to its page."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from agents.circuits.chat import figures
from agents.circuits.chat.contrasts import RANKING, Contrasts
from agents.circuits.chat.example import example_game
from agents.circuits.chat.findings import SAMENESS
from agents.circuits.chat.reading import ROTARY, Reader
from agents.circuits.chat.roles import ROLES
from agents.circuits.chat.study import run_study, with_queries
from agents.circuits.chat.verdict import holds
from agents.circuits.report import CIRCUIT_FILE, REPORT_FILE, VERDICTS
from agents.circuits.verdict import listed
from agents.families.config import AgentConfig, warn_of_other_environment
from agents.families.formats import format_of
from agents.families.loading import Loaded
from agents.options import AgentOptions
from agents.policies.choosing import local_agent
from agents.reporting.intervals import show
from agents.reporting.pages import write_page
from agents.reporting.plotting import save
from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.game.variants import Environment, load_environment, variant_name
from tree_tasks.interfaces.loading import InterfaceInput
from tree_tasks.sources.find import FOR_TRAINING
from tree_tasks.sources.public import public_hierarchy
from tree_tasks.sources.queries import split_of_goal
from tree_tasks.storage.files import JsonObject, write_json

FIGURES = {"heads.png": figures.heads_by_interface, "faithfulness.png": figures.completeness}


def applies_to(loaded: Loaded) -> bool:
    return loaded.family.writes_calls and loaded.model.config.model_type in ROTARY


class ChatAnalysis:
    def __init__(
        self,
        loaded: Loaded,
        depth: int | None,
        k: int | None,
        seed: int,
        environment: Environment | str | None,
        interface: InterfaceInput,
        sought: Sequence[Task] | None,
    ) -> None:
        """`sought` has the queries. By default, they are the benchmark's that no agent trains on."""
        self._agent = agent = cast(AgentConfig, loaded.config)
        variant = load_environment(environment)
        warn_of_other_environment(loaded.model.name_or_path, agent.environment, variant_name(variant))
        self._reader = Reader(loaded.model)
        self._player, _ = local_agent("agent", loaded, AgentOptions(interface=interface))
        self.contrasts = Contrasts(
            format_of(loaded.model, loaded.tokenizer, agent),
            agent.interface_to_play(interface),
            TaskFamily(depth or loaded.family.analysis.depth, k or agent.k),
            variant,
            seed,
            _public_queries() if sought is None else sought,
        )

    def run(self, probes: int, episodes: int, stage: Callable[[str], None]) -> JsonObject:
        return run_study(self._reader, self._player, self._agent, self.contrasts, probes, episodes, stage)

    def write(self, folder: Path, circuit: JsonObject) -> None:
        roles = {role: found["heads"] for role, found in circuit["interfaces"][0]["roles"].items()}
        contrasts = with_queries(self.contrasts)
        if contrasts is not self.contrasts and not roles.get(RANKING):  # It may not even play there.
            contrasts = replace(self.contrasts, sought=())
        images = {}
        for name, draw in FIGURES.items():
            save(draw(circuit), folder / name)
            images[name] = base64.b64encode((folder / name).read_bytes()).decode()
        write_page(
            folder / REPORT_FILE,
            "chat_circuit.html",
            circuit=circuit,
            headline=f"{VERDICTS[circuit['verdict']]} {SAMENESS[circuit['sameness']]}",
            images=images,
            example=example_game(self._reader, self._player, contrasts, roles),
            roles=ROLES,
            show=show,
            listed=listed,
            holds=holds,
        )
        write_json(folder / CIRCUIT_FILE, circuit)


def _public_queries() -> list[Task]:
    try:
        tasks = [task for name in FOR_TRAINING for task in public_hierarchy(name)[1]]
    except InputError as error:
        warn(f"ranking is not tested: {error}")
        return []
    return [task for task in tasks if split_of_goal(task) != "train"]
