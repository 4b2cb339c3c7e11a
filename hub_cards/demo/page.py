"""Writing the playground's folder, which is also a static Space: its page, an animation and a card."""

import base64
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CardData

from agents.bundled import OVERLAYS
from agents.circuits.analysis import PatchingAnalysis
from agents.circuits.lab import Lab
from agents.circuits.schema import head_name
from agents.decoding.decoder import context_length
from agents.families.config import AgentConfig
from agents.families.loading import LoadedModel, load_model, locate
from agents.rendering.words import keywords
from agents.reporting.pages import write_page
from agents.rollouts import rollout
from hub_cards.cards import LICENSE, TAGS_WITHOUT_RL, render_card
from hub_cards.commands import DemoOptions
from hub_cards.demo import ANIMATION_FILE, PAGE_FILE, PAGE_MARKER
from hub_cards.local_paths import public_name
from tree_tasks import Episode, InputError, View
from tree_tasks.game.memory import ALL, OWN, Memory
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.base import UPDOWN, with_forget
from tree_tasks.storage.files import JsonObject, read_json, write_text
from tree_tasks.storage.folders import CARD_FILE, OutputFolder
from tree_tasks.text.prompts import move_text

MAX_BYTES, MAX_DEPTH = 3_000_000, 4
MAX_NAMES = 512
"""The page draws its names from so many of the small model's."""
FORGETTER = "bundled-forget"
"""The agent of the last step in the playground of `bundled`. Any other playground has only its own agent."""
_TOO_LARGE = f"is too large for the page, which holds {MAX_BYTES // 10**6} MB"
_INSTEAD = "Give a small agent or the paper's model, such as bundled; `tree-tasks play` takes any."
_ORIGINS = {
    "constructed": "Its weights were set by formula.",
    "bundled": "It learned recall on random text, and then search from reward, in trees no deeper than 2.",
    FORGETTER: "It learned to recall and compare names on random text, and then from reward what to forget.",
}
_HERE = Path(__file__).parent


@torch.no_grad()
def build_demo(options: DemoOptions) -> Path:
    """Write the playground's page, animation and card, and return the path of the page.

    It analyses the model to find the heads that a visitor can switch off. It refuses a model that the page
    cannot run or hold, and an existing playground without `overwrite`.
    """
    model = options.model
    folder = OutputFolder(options.output_dir, "demo")
    if folder.finished(PAGE_FILE) and not options.overwrite:
        raise InputError(f"{folder.path} holds a playground; choose another output_dir, or pass --overwrite.")
    folder.require_free(PAGE_FILE, ANIMATION_FILE)
    if model not in ("constructed", *SEARCHERS):
        _require_runnable(model, options.revision)
    lab = Lab(model, depth=1, device="cpu", revision=options.revision)
    agents = [page_agent(lab.loaded)]
    lab.family = replace(lab.family, depth=min(agents[0]["deepest"], 3))
    circuit = PatchingAnalysis(lab, probes=64, episodes=32).find_roles()
    roles = {role: circuit[f"{role}_heads"] for role in circuit["roles"]}
    # For each role and probe: what the role's heads give where its fact is absent.
    agents[0]["donors"] = {
        role: [
            {head_name(head): probe[head] for head in heads}
            for probe in lab.without_fact(role)[:, :, 0].unbind(1)
        ]
        for role, heads in roles.items()
    }
    name, origin = public_name(model, lab.loaded.identity), _ORIGINS.get(model, "")
    if lab.loaded.config and lab.loaded.config.imitation:
        origin = "This one is a baseline, trained to imitate depth-first search."
    origins = {name: origin}
    if model == "bundled":
        agents.append(page_agent(load_model(FORGETTER)))
        origins[FORGETTER] = _ORIGINS[FORGETTER]
    config = {
        "k": lab.family.k,
        "calls": _calls(lab.family.k),
        "heads": list(map(head_name, lab.heads)),
        "roles": {role: list(map(head_name, heads)) for role, heads in roles.items()},
    }
    with folder.claim(), folder.writing() as staging:
        write_page(
            staging / PAGE_FILE,
            _HERE / "demo.html",
            marker=PAGE_MARKER,
            origins=origins,
            config=config,
            agents=agents,
            packed=json.dumps(agents, default=_base64),
        )
        if (size := (staging / PAGE_FILE).stat().st_size) > MAX_BYTES:
            raise InputError(f"{model} {_TOO_LARGE}: it would take {size / 1e6:.1f} MB. {_INSTEAD}")
        games = sorted(rollout(lab.policy, lab.games(9, "example")), key=lambda game: len(game.steps))
        _write_animation(staging / ANIMATION_FILE, games[len(games) // 2])
        header = CardData(
            title="A transformer that searches",
            sdk="static",
            app_file=PAGE_FILE,
            license=LICENSE,
            models=[name] if lab.loaded.identity["source"] == "hub" else None,
            tags=TAGS_WITHOUT_RL,
        )
        write_text(staging / CARD_FILE, render_card("space.md", header, name=name, origin=origin))
    return folder.path / PAGE_FILE


def _require_runnable(model: str, revision: str | None) -> None:
    """Refuse a model that the page cannot run: a pretrained one, a GPT-2, or one trained by other rules.

    Only its config is read, so nothing large is downloaded.
    """
    config = {} if model in OVERLAYS else read_json(locate(model, revision)[0] / "config.json")
    agent = AgentConfig.read(config.get("tree_tasks"))
    if not (agent and agent.family.from_scratch):
        raise InputError(f"{model} is a pretrained model, and {_TOO_LARGE}. {_INSTEAD}")
    obstacles = {
        "has the architecture gpt2": config["model_type"] == "gpt2",
        "was trained in a variant": agent.environment,
        f"has the memory {agent.memory}": Memory.of(agent.memory).kind not in (ALL, OWN),
    }
    for cause, applies in obstacles.items():
        if applies:
            raise InputError(f"{model} {cause}, which the page cannot run. {_INSTEAD}")


def _calls(k: int) -> list[str]:
    """Return the text of each action, with `forget()` last."""
    return list(map(str, with_forget(UPDOWN).calls(View(k))))


def page_agent(loaded: LoadedModel) -> JsonObject:
    """Return what the page needs of an agent: its weights as model.js reads them, and the games it can play.

    Those are given by the size of its `pool` of names, its `limit` of turns or 0, and the `deepest` tree.
    """
    model: Any = loaded.model  # Its parts have no types.
    agent = loaded.config
    assert agent and agent.name_pool
    is_paper, k, limit = agent.kind == "paper", agent.k, Memory.of(agent.memory).limit
    pool = agent.name_pool if is_paper else min(agent.name_pool, MAX_NAMES)
    for depth in range(MAX_DEPTH, 0, -1):
        nodes = sum(k**level for level in range(depth + 1))
        # A search walks each edge twice, and a turn has three tokens.
        turns = min(2 * nodes, limit or 2 * nodes)
        if nodes <= pool and k * depth <= turns < context_length(model) // 3:
            break
    games = {"pool": pool, "limit": limit, "deepest": depth}
    if is_paper:
        attention = model.model.attention
        return games | {"B": attention.B, "C": attention.C, "output": [attention.output.weight[: k + 1]]}
    trunk, calls = model.transformer, _calls(k)[: k + 1 + bool(limit)]
    positions = trunk.wpe.weight[: 3 * turns + 3]
    layers = [
        {
            name.rpartition(".")[2]: list(part.parameters(recurse=False))
            for name, part in block.named_modules()
        }
        | {"window": model.config.window_size if block.attn.attention_type == "local" else len(positions)}
        for block in trunk.h
    ]
    return games | {
        "heads": model.config.num_heads,
        "width": model.config.hidden_size,
        "epsilon": trunk.ln_f.eps,
        "words": trunk.wte.weight[: len(keywords(k)) + pool],
        "positions": positions if positions.any() else None,
        "layers": layers,
        "norm": list(trunk.ln_f.parameters()),
        "output": [model.lm_head.weight[loaded.tokenizer.convert_tokens_to_ids(calls)]],
    }


def _base64(tensor: torch.Tensor) -> str:
    """Return a tensor's values as little-endian float32, in base64."""
    return base64.b64encode(tensor.detach().numpy().astype("<f4").tobytes()).decode()


def _write_animation(path: Path, game: Episode) -> None:
    """Write a game on a perfect tree as an animated SVG, for places that run no script."""
    task = game.task
    width, margin, level = 720, 20, 62
    places = [
        (round(margin + width * (index + 0.5) / task.k**depth, 1), margin + 6 + level * depth)
        for depth in range(task.depth + 1)
        for index in range(task.k**depth)
    ]
    first, *later = game.observations
    write_page(
        path,
        _HERE / "search.svg",
        task=task,
        places=places,
        radius=min(9, round(width / task.k**task.depth / 3, 1)),
        walk=[0, *(step.node for step in game.steps)],
        turns=[first, *(f"{move_text(game, turn)} {seen}".strip() for turn, seen in enumerate(later))],
    )
