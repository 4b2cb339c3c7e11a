"""Writing the playground's folder, which is also a static Space."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from agents.bundled import OVERLAYS
from agents.circuits.lab import Lab
from agents.circuits.study import Study
from agents.circuits.verdict import listed
from agents.decoding.decoder import context_length
from agents.families.config import AgentConfig
from agents.families.loading import locate
from agents.reporting.pages import write_page
from agents.rollouts import rollout
from hub_cards.cards import space_card
from hub_cards.contents import ANIMATION_FILE, PAGE_FILE, PAGE_MARKER
from hub_cards.demo.animation import write_animation
from hub_cards.demo.weights import MOST_NAMES, page_weights
from hub_cards.local_paths import public_name
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.storage.files import read_json
from tree_tasks.storage.folders import OutputFolder

MAX_BYTES, DEEPEST = 3_000_000, 4
TOO_LARGE = f"is too large for the page, which holds {MAX_BYTES // 10**6} MB"
INSTEAD = "Give a small agent or the paper's model, such as bundled; `tree-tasks play` takes any."


@torch.no_grad()
def build_demo(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    revision: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the playground, and return the path of its page. The analysis finds the heads to switch off."""
    name = os.fspath(model)
    folder = OutputFolder(output_dir, "demo")
    if folder.ours(PAGE_FILE) and not overwrite:
        raise InputError(f"{folder.path} holds a playground; choose another output_dir, or pass --overwrite.")
    folder.require_free(PAGE_FILE, ANIMATION_FILE)
    if name not in ("constructed", *SEARCHERS):
        _check_model(name, revision)
    lab = Lab(name, depth=1, device="cpu", revision=revision)
    lengths = _longest_games(lab)
    lab.family = replace(lab.family, depth=min(max(lengths), 3))
    study = Study(lab, probes=64, episodes=32, top=6, stage=lambda _: None)
    found = study.find_roles()
    shown = public_name(name, lab.loaded.identity)
    origin = _origin(name, lab.loaded.config)
    with folder.claim():
        with folder.writing() as staging:
            write_page(
                staging / PAGE_FILE,
                Path(__file__).with_name("demo.html"),
                marker=PAGE_MARKER,
                name=shown,
                origin=origin,
                weights=page_weights(lab, max(lengths.values())),
                roles={role: found[f"{role}_heads"] for role in found["roles"]},
                heads=lab.heads,
                calls=[str(call) for call in UPDOWN.calls(View(lab.family.k))],
                deepest=max(lengths),
                listed=listed,
            )
            if (size := (staging / PAGE_FILE).stat().st_size) > MAX_BYTES:
                raise InputError(f"{name} {TOO_LARGE}: it would take {size / 1e6:.1f} MB. {INSTEAD}")
            games = sorted(rollout(lab.policy, lab.games(9, "example")), key=lambda game: len(game.steps))
            write_animation(staging / ANIMATION_FILE, games[len(games) // 2])
        folder.write_card(space_card(shown, origin, on_hub=lab.loaded.identity["source"] == "hub"))
    return folder.path / PAGE_FILE


def _check_model(name: str, revision: str | None) -> None:
    """From its config alone, so that nothing large is downloaded."""
    config = {} if name in OVERLAYS else read_json(locate(name, revision)[0] / "config.json")
    agent = AgentConfig.read(config.get("tree_tasks"))
    if not (agent and agent.family.tiny):
        raise InputError(f"{name} is a pretrained model, and {TOO_LARGE}. {INSTEAD}")
    if config["model_type"] == "gpt2" or agent.environment:
        what = "has the architecture gpt2" if config["model_type"] == "gpt2" else "was trained in a variant"
        raise InputError(f"{name} {what}, which the page cannot run. {INSTEAD}")


def _longest_games(lab: Lab) -> dict[int, int]:
    """In tokens, for each depth that the model has the names and the context for."""
    lengths = {}
    pool = lab.family.name_pool
    with suppress(InputError):
        for depth in range(1, DEEPEST + 1):
            task = replace(lab.family, depth=depth, name_pool=min(pool, MOST_NAMES)).task(0, 0)
            if (length := lab.format.longest_episode(Episode(task), pool)) <= context_length(lab.model):
                lengths[depth] = length
    return lengths


def _origin(name: str, agent: AgentConfig | None) -> str:
    if name == "constructed":
        return "Its weights were set by formula."
    if agent and agent.imitation:
        return "This one is a baseline, trained to imitate depth-first search."
    if name == "bundled":
        return "It learned to search from reward alone, and never saw a tree deeper than 2."
    return ""
