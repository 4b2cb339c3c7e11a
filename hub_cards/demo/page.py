"""Writing the playground's folder, which is also a static Space: its page, an animation and a card."""

import base64
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CardData

from agents.bundled import OVERLAYS
from agents.circuits.analysis import PatchingAnalysis
from agents.circuits.lab import Lab
from agents.circuits.schema import head_names
from agents.decoding.decoder import context_length
from agents.families.config import AgentConfig
from agents.families.loading import locate
from agents.families.paper import PaperModel
from agents.rendering.words import keywords
from agents.reporting.pages import write_page
from agents.rollouts import rollout
from hub_cards.cards import LICENSE, TAGS_WITHOUT_RL, render_card
from hub_cards.commands import DemoOptions
from hub_cards.demo import ANIMATION_FILE, PAGE_FILE, PAGE_MARKER
from hub_cards.local_paths import public_name
from tree_tasks import Episode, InputError, View
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.base import UPDOWN
from tree_tasks.sources.records import require_listed
from tree_tasks.storage.files import read_json, write_text
from tree_tasks.storage.folders import CARD_FILE, OutputFolder
from tree_tasks.text.prompts import move_text

MAX_BYTES, MAX_DEPTH = 3_000_000, 4
MAX_NAMES = 512
"""The page draws its names from so many of the small model's."""
_TOO_LARGE = f"is too large for the page, which holds {MAX_BYTES // 10**6} MB"
_INSTEAD = "Give a small agent or the paper's model, such as bundled; `tree-tasks play` takes any."
_ORIGINS = {
    "constructed": "Its weights were set by formula.",
    "bundled": "It learned to search from reward alone, and never saw a tree deeper than 2.",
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
    deepest, positions = _deepest_game(lab)
    lab.family = replace(lab.family, depth=min(deepest, 3))
    circuit = PatchingAnalysis(lab, probes=64, episodes=32).find_roles()
    roles = {role: circuit[f"{role}_heads"] for role in circuit["roles"]}
    name, origin = public_name(model, lab.loaded.identity), _ORIGINS.get(model, "")
    if lab.loaded.config and lab.loaded.config.imitation:
        origin = "This one is a baseline, trained to imitate depth-first search."
    is_paper = isinstance(lab.model, PaperModel)
    pool = lab.family.name_pool if is_paper else min(lab.family.name_pool, MAX_NAMES)
    weights = _paper_weights(lab.model) if is_paper else _small_weights(lab, pool, positions)
    # For each role, layer and probe: what the heads give where the role's fact is absent.
    weights["donors"] = {
        role: [[list(probe[0]) for probe in layer] for layer in lab.without_fact(role)] for role in roles
    }
    weights["pool"] = pool
    config = {
        "k": lab.family.k,
        "deepest": deepest,
        "roles": roles,
        "heads": lab.heads,
        "calls": list(map(str, UPDOWN.calls(View(lab.family.k)))),
    }
    with folder.claim(), folder.writing() as staging:
        write_page(
            staging / PAGE_FILE,
            _HERE / "demo.html",
            marker=PAGE_MARKER,
            name=name,
            origin=origin,
            config=config,
            weights=json.dumps(weights, default=_base64),
            head_names=head_names,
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
    """Refuse a model that the page cannot run: a pretrained one, a GPT-2, or one trained in a variant.

    Only its config is read, so nothing large is downloaded.
    """
    config = {} if model in OVERLAYS else read_json(locate(model, revision)[0] / "config.json")
    agent = AgentConfig.read(config.get("tree_tasks"))
    if not (agent and agent.family.from_scratch):
        raise InputError(f"{model} is a pretrained model, and {_TOO_LARGE}. {_INSTEAD}")
    if config["model_type"] == "gpt2" or agent.environment:
        cause = "was trained in a variant" if agent.environment else "has the architecture gpt2"
        raise InputError(f"{model} {cause}, which the page cannot run. {_INSTEAD}")


def _deepest_game(lab: Lab) -> tuple[int, int]:
    """Return the greatest depth, up to `MAX_DEPTH`, that the model has names and context for.

    The second number is the length in tokens of the longest game at that depth.
    """
    fitting = []
    pool, context = lab.family.name_pool, context_length(lab.model)
    with suppress(InputError):  # There are too few names for this depth.
        for depth in range(1, MAX_DEPTH + 1):
            task = replace(lab.family, depth=depth, name_pool=min(pool, MAX_NAMES)).task(0, 0)
            require_listed(task)
            if (length := lab.format.longest_episode(Episode(task), context)) <= context:
                fitting.append((depth, length))
    return max(fitting)


def _paper_weights(model: PaperModel) -> dict[str, object]:
    """Return the weights of the paper's model, as `paperModel` in model.js reads them."""
    attention: Any = model.model.attention
    return {"B": attention.B, "C": attention.C, "output": [attention.output.weight]}


def _small_weights(lab: Lab, names: int, positions: int) -> dict[str, object]:
    """Return the small model's weights for so many names and positions, as model.js reads them."""
    model: Any = lab.model  # A GPT-Neo, whose parts have no types.
    trunk = model.transformer
    position_embeddings = trunk.wpe.weight[:positions]
    layers = [
        {
            name.rpartition(".")[2]: list(part.parameters(recurse=False))
            for name, part in block.named_modules()
        }
        | {"window": lab.anatomy.window(number) or positions}
        for number, block in enumerate(trunk.h)
    ]
    return {
        "heads": lab.anatomy.heads_per_layer,
        "width": model.config.hidden_size,
        "epsilon": trunk.ln_f.eps,
        "words": trunk.wte.weight[: len(keywords(lab.family.k)) + names],
        "positions": position_embeddings if position_embeddings.any() else None,
        "layers": layers,
        "norm": list(trunk.ln_f.parameters()),
        "output": [model.lm_head.weight[lab.trie.branches[0].options]],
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
