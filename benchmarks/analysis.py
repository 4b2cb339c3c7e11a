"""Whether ranking heads by integrated gradients picks the heads that patching each one alone picks."""

import time

import torch

from agents.circuits.anatomy import head_name
from agents.circuits.lab import Lab
from agents.circuits.roles import ROLES
from agents.circuits.sets import smallest_set
from tree_tasks.storage.files import JsonObject

PROBES = 32


@torch.no_grad()
def against_sweep(model: str) -> JsonObject:
    """For each role, the set that is picked by each ranking, and how much longer the sweep takes."""
    lab = Lab(model, depth=2)
    found = {}
    for role in ROLES:
        pairs = lab.pairs(role, PROBES)
        began = time.perf_counter()
        scores = pairs.attributions()
        ranked = time.perf_counter()
        exact = {head: float(pairs.moved([head]).mean()) for head in lab.heads}
        swept = time.perf_counter()
        size = len(smallest_set(pairs, lab.heads)[0])
        found[role] = {
            "by_gradients": sorted(map(head_name, sorted(lab.heads, key=lambda head: -scores[head])[:size])),
            "by_sweep": sorted(map(head_name, sorted(lab.heads, key=lambda head: -exact[head])[:size])),
            "sweep_over_gradients": (swept - ranked) / (ranked - began),
        }
    return found
