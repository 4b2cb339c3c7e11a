"""The circuit over training, from a run's base model and snapshots."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from agents.circuits.ablations import play_summary
from agents.circuits.anatomy import Head
from agents.circuits.lab import Lab
from agents.circuits.roles import ROLES
from agents.run_folder import BASE, METRICS_FILE, snapshots
from tree_tasks.storage.files import JsonObject, read_json

PROBES, EPISODES = 32, 100


def has_timeline(run: Path) -> bool:
    return (run / METRICS_FILE).is_file() and bool(snapshots(run))


def timeline(run: Path, final: Lab, heads: Mapping[str, Sequence[Head]]) -> JsonObject:
    """The final model's heads, measured in each snapshot on the same DFS transcripts."""
    loaded = final.loaded._replace(model=copy.deepcopy(final.model))
    lab = Lab(
        loaded,
        depth=final.family.depth,
        seed=final.seed,
        environment=final.environment,
        interface=final.interface,
    )
    points = []
    for episodes, weights in _weights(run):
        for name, weight in lab.model.named_parameters():
            if name in weights:  # The base lacks the rows for a variant's words.
                weight[: len(weights[name])] = weights[name]
        sample = lab.sample(PROBES, "timeline")
        success = play_summary(lab.play(EPISODES))["success"]
        point = {"episodes": episodes, "success": success["mean"], **sample.skills()}
        for role, group in heads.items():
            if group:
                mass = sample.attention(ROLES[role].targets[0])[0].mean(-1)
                point[f"{role}_attention"] = sum(float(mass[head]) for head in group) / len(group)
                point[f"{role}_patch"] = float(lab.pairs(role, PROBES, "timeline").moved(group).mean())
        points.append(point)
    return {"heads": heads, "stages": read_json(run / METRICS_FILE)["stages"], "points": points}


def _weights(run: Path) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """The base comes with its action rows as recall left them; zeroed, it would fail trivially."""
    if (run / BASE / "model.safetensors").is_file():
        yield 0, load_file(run / BASE / "model.safetensors")
    for episodes, path in snapshots(run):
        yield episodes, load_file(path)
