"""Played episodes as tensors, and the forward pass that scores them again for the loss.

Tensors have an entry for each token, each choice (a branch of `ActionTrie`), or each step (an
action). Only steps carry advantages and loss, so tool results are read but never trained on.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from agents.inference.decoder import plain_states
from agents.policies.constrained import Choices, ConstrainedPolicy
from agents.rollouts import turns
from agents.small import fast_path
from tree_tasks.rules import Episode

Batch = dict[str, Tensor]

PASS_TOKENS = 80
"""What one more forward pass costs a pretrained model on a CPU, in tokens: it reads every weight again."""

_PER_CHOICE = ("choice_mask", "positions", "branches", "options", "steps")
_PER_STEP = ("step_mask", "log_probs", "values", "rewards", "advantages", "returns", "ref_log_probs")


class Scores(NamedTuple):
    log_probs: Float[Tensor, "episode step"]
    entropies: Float[Tensor, "episode step"]
    mean_log_probs: Float[Tensor, "episode step"]
    values: Float[Tensor, "episode step"]


@torch.no_grad()
def collect(policy: ConstrainedPolicy, episodes: Sequence[Episode]) -> Batch:
    """Play the episodes. The ids, log-probabilities and values are those of the sampling itself."""
    record: list[Choices] = []
    run = policy.begin(episodes, record)
    for _ in turns(run, episodes):
        pass
    device = policy.model.device

    def column(name: str) -> np.ndarray:
        return np.fromiter(chain.from_iterable(getattr(choices, name) for choices in record), np.int64)

    owners = column("episodes")
    order = torch.from_numpy(owners.argsort(kind="stable")).to(device)
    batch = {"choice_mask": _first(np.bincount(owners, minlength=len(episodes)), device)}
    flat = {name: torch.from_numpy(column(name)) for name in ("positions", "branches", "steps")}
    flat["options"] = torch.cat([choices.options for choices in record])
    for name, values in flat.items():
        batch[name] = _padded(values.to(device)[order], batch["choice_mask"])
    lengths = (batch["positions"].amax(1) + 1).cpu().numpy()
    ids = chain.from_iterable(
        transcript.ids()[:length] for transcript, length in zip(run.transcripts, lengths, strict=True)
    )
    batch["token_mask"] = _first(lengths, device)
    batch["input_ids"] = _padded(torch.from_numpy(np.fromiter(ids, np.int64)).to(device), batch["token_mask"])
    step_counts = np.array([len(episode.steps) for episode in episodes])
    batch["step_mask"] = _first(step_counts, device)
    last = torch.nn.functional.one_hot(torch.from_numpy(step_counts - 1)).to(device)
    batch["rewards"] = last * torch.tensor([episode.reward for episode in episodes], device=device)[:, None]
    logits = torch.cat([choices.logits for choices in record])[order]
    hidden = torch.cat([choices.hidden for choices in record])[order]
    scores = _by_step(policy, batch, logits, hidden)
    return batch | {"log_probs": scores.log_probs, "values": scores.values}


def score(policy: ConstrainedPolicy, model: Any, batch: Batch) -> Scores:
    """Score the batch's actions under `model`, which is the policy's or a reference."""
    ids, active = batch["input_ids"], batch["choice_mask"]
    if policy.fast:
        hidden = fast_path.hidden_states(model, ids, batch["positions"], active)
    else:
        states = _states(model, ids, batch["token_mask"].sum(1).tolist(), grouped=policy.compact.pool is None)
        hidden = states[active.nonzero()[:, 0], batch["positions"][active]]
    logits = policy.trie.logits(model, hidden, batch["branches"][active])
    return _by_step(policy, batch, logits, hidden)


def _states(
    model: Any, ids: Tensor, lengths: list[int], *, grouped: bool
) -> Float[Tensor, "episode token width"]:
    """Final hidden states, in the order of the rows."""
    groups = length_groups(lengths) if grouped else [list(range(len(lengths)))]
    parts = []
    for rows in groups:
        part = ids[rows, : max(lengths[row] for row in rows)]
        states = plain_states(model, part)
        parts.append(torch.nn.functional.pad(states, (0, 0, 0, max(lengths) - part.shape[1])))
    return torch.cat(parts)[torch.tensor(list(chain.from_iterable(groups))).argsort()]


def length_groups(lengths: Sequence[int]) -> list[list[int]]:
    """Split the rows into forward passes, with the least padding for the number of passes' cost."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    best: list[tuple[int, list[list[int]]]] = [(0, [])]  # For each count of rows: the cost, and the groups.
    for end in range(1, len(order) + 1):
        cost, start = min(
            (best[start][0] + PASS_TOKENS + (end - start) * lengths[order[start]], start)
            for start in range(end)
        )
        best.append((cost, [*best[start][1], order[start:end]]))
    return best[-1][1]


def trimmed(batch: Batch) -> Batch:
    """Drop the columns that only other minibatches of the rollout needed."""
    batch = dict(batch)
    for names in (("token_mask", "input_ids"), _PER_CHOICE, _PER_STEP):
        width = int(batch[names[0]].sum(1).max())
        batch |= {name: batch[name][:, :width] for name in names if name in batch}
    return batch


def _by_step(
    policy: ConstrainedPolicy,
    batch: Batch,
    logits: Float[Tensor, "choice option"],
    hidden: Float[Tensor, "choice width"],
) -> Scores:
    """Sum over each action's choices. The critic reads the state at the first of them."""
    with torch.autocast(hidden.device.type, enabled=False):
        values = policy.model.value_head(hidden.float())[:, 0]
    active = batch["choice_mask"]
    branches = batch["branches"][active]
    used = policy.trie.used.to(logits.device)[branches]
    log_probs = (logits / policy.temperature).log_softmax(-1)
    per_choice = torch.stack(
        [
            log_probs.gather(1, batch["options"][active][:, None])[:, 0],
            -(log_probs.exp() * log_probs).sum(-1),
            (log_probs * used).sum(-1) / used.sum(-1),
            values * (branches == 0),
        ]
    )
    episodes, steps = batch["step_mask"].shape
    cells = active.nonzero()[:, 0] * steps + batch["steps"][active]
    totals = per_choice.new_zeros(len(per_choice), episodes * steps).index_add(1, cells, per_choice)
    return Scores(*totals.view(-1, episodes, steps))


def _first(lengths: np.ndarray, device: torch.device) -> Bool[Tensor, "row column"]:
    return torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(device)


def _padded(flat: Tensor, mask: Bool[Tensor, "row column"]) -> Tensor:
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat)
