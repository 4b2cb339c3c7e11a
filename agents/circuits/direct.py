"""What heads and MLPs write straight to the action logits, through the final norm alone."""

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.probe_set import Outputs, ProbeSet
from agents.policies.action_trie import ActionTrie


def action_logits(
    trie: ActionTrie, logits: Float[Tensor, "*any branch option"]
) -> Float[Tensor, "*any action"]:
    """An action's logit: the sum over its branches of its option's lead on the branch's mean."""
    return torch.einsum("...fo,afo->...a", logits * trie.used, _paths(trie))


def head_effects(probes: ProbeSet, means: Outputs) -> Float[Tensor, "layer head probe action"]:
    """Of each head's departure from its mean."""
    anatomy = probes.anatomy
    directions = _directions(probes)
    scaled = (probes.outputs - means) / anatomy.final_scale(probes.stream)[..., None, None]
    effects = [
        torch.einsum("pfhd,hdw,pafw->hpfa", outputs, anatomy.output_weights(layer).float(), directions).sum(2)
        for layer, outputs in enumerate(scaled)
    ]
    return torch.stack(effects).cpu()


def mlp_effects(probes: ProbeSet) -> list[Float[Tensor, "probe action"]]:
    scale = probes.anatomy.final_scale(probes.stream)[..., None]
    directions = _directions(probes)
    return [torch.einsum("pfw,pafw->pa", output / scale, directions).cpu() for output in probes.mlp_outputs]


def _paths(trie: ActionTrie) -> Float[Tensor, "action branch option"]:
    paths = torch.zeros(len(trie.paths), *trie.used.shape)
    for action, path in enumerate(trie.paths):
        for branch, option in path:
            paths[action, branch] = -(trie.used[branch] / trie.used[branch].sum())
            paths[action, branch, option] += 1
    return paths


def _directions(probes: ProbeSet) -> Float[Tensor, "probe action branch width"]:
    paths = _paths(probes.trie)
    tokens = probes.policy.table.tokens[probes.branches, : paths.shape[-1]]
    rows = probes.policy.model.get_output_embeddings().weight[tokens].to(probes.device, torch.float)
    return probes.anatomy.through_final_norm(torch.einsum("afo,pfow->pafw", paths.to(rows), rows))
