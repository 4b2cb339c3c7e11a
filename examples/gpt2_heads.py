"""Did reward recruit distilgpt2's induction heads, or build new ones?

    python examples/gpt2_heads.py OUTPUT_DIR

It compares `bundled-gpt2` with the same model whose blocks are put back as pretraining left them.
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from agents.circuits import Lab
from agents.circuits.figures import attention_map
from agents.circuits.schema import head_name
from agents.reporting.plotting import panels, save
from tree_tasks.storage.files import write_json
from tree_tasks.storage.folders import OutputFolder

DEPTH, PAIRS = 2, 64
Measures = dict[str, torch.Tensor]


def measure_heads(lab: Lab) -> Measures:
    """Return where each head looks, and how its writing changes when an earlier move takes another child."""
    pairs = lab.pairs("history", PAIRS, "confirmation")
    real, changed = pairs.probes, pairs.counterfactuals
    weights = torch.stack([projection.weight for projection in lab.anatomy.projections])
    matrices = weights.unflatten(1, (12, -1))
    written = torch.einsum("lphd,lhdw->lhpw", (real.outputs - changed.outputs)[:, :, 0], matrices)
    actions = lab.model.get_input_embeddings().weight[lab.trie.branches[0].options]
    moved = (real.tried.float() - changed.tried.float()) @ actions * lab.model.transformer.ln_f.weight
    return {
        "attention": real.attention_on("earlier_moves").mean(-1),
        "chance": real.chance("earlier_moves"),
        "written": written,
        "size": written.norm(dim=-1).mean(-1),
        # In GPT-2 a token's embedding is also its output row, so this is how much a head copies.
        "copying": F.cosine_similarity(moved - moved.mean(-1, keepdim=True), written, dim=-1).mean(-1),
        "gap": pairs.gap,
    }


@torch.no_grad()
def main(output_dir: str) -> None:
    """Write a figure of all heads' attention before and after, and a table of the five that look most."""
    lab = Lab("bundled-gpt2", depth=DEPTH)
    after = measure_heads(lab)
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for name, weight in lab.model.transformer.h.named_parameters():
        weight.copy_(pretrained.transformer.h.get_parameter(name))
    before = measure_heads(lab)

    attention = before["attention"].maximum(after["attention"])
    kept = F.cosine_similarity(before["written"], after["written"], dim=-1).mean(-1)
    table = {}
    for head in sorted(lab.heads, key=lambda head: -attention[head])[:5]:
        keys = ("attention", "size", "copying")
        row = {key: [round(side[key][head].item(), 2) for side in (before, after)] for key in keys}
        table[head_name(head)] = {**row, "cosine_with_before": round(kept[head].item(), 2)}
    chance = round(after["chance"].mean().item(), 2)
    gaps = [round(side["gap"].mean().item(), 1) for side in (before, after)]
    figure, axes = panels(1, 2, (9, 2.9))
    for axis, when, side in zip(axes, ("Before", "After"), (before, after), strict=True):
        attention_map(axis, side["attention"].numpy(), f"{when} reward: attention on earlier moves")
    with OutputFolder(output_dir, "example").writing() as staging:
        write_json(staging / "gpt2_heads.json", {"chance": chance, "heads": table, "history_gap": gaps})
        save(figure, staging / "gpt2_heads.png")


if __name__ == "__main__":
    main(sys.argv[1])
