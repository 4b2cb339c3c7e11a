"""Did reward recruit distilgpt2's induction heads, or build new ones?

    python examples/gpt2_heads.py OUTPUT_DIR

It compares `bundled-gpt2` with the same model whose blocks are put back as pretraining left them.
"""

import re
import sys

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, PreTrainedModel

from agents.circuits import Lab
from agents.reporting.plotting import BLUE, GREY, panels, save
from tree_tasks.storage.files import write_json
from tree_tasks.storage.folders import OutputFolder

DEPTH, PAIRS, GAMES = 2, 64, 100
PARTS = {
    "nothing": ("^$", slice(None)),
    "all queries and keys": (r"attn\.c_attn", slice(0, 2 * 768)),
    "all of attention": (r"attn\.", slice(None)),
    "the MLPs": (r"mlp\.", slice(None)),
    "the whole blocks": ("", slice(None)),
}
"""For each part, a pattern for the names of its weights, and its columns in them."""
Measures = dict[str, torch.Tensor]


def put_back(pretrained: PreTrainedModel, part: str) -> Lab:
    """Return a lab of the trained agent in which one of `PARTS` has its pretrained weights again."""
    lab = Lab("bundled-gpt2", depth=DEPTH)
    pattern, columns = PARTS[part]
    for name, weight in lab.model.transformer.h.named_parameters():
        if re.search(pattern, name):
            weight[..., columns] = pretrained.transformer.h.get_parameter(name)[..., columns]
    return lab


def measure_heads(lab: Lab) -> Measures:
    """Return where each head looks, and how its writing changes when an earlier move takes another child."""
    pairs = lab.pairs("history", PAIRS, "confirmation")
    real, changed = pairs.probes, pairs.counterfactuals
    matrices = torch.stack([lab.anatomy.output_weights(layer) for layer in range(lab.anatomy.layers)])
    written = torch.einsum("lphd,lhdw->lhpw", (real.outputs - changed.outputs)[:, :, 0], matrices)
    actions = lab.model.get_input_embeddings().weight[lab.trie.branches[0].options]
    moved = (real.tried.float() - changed.tried.float()) @ actions
    return {
        "attention": real.attention_on("earlier_moves").mean(-1),
        "chance": real.chance("earlier_moves"),
        "written": written,
        "size": written.norm(dim=-1).mean(-1),
        # In GPT-2 a token's embedding is also its output row, so this is how much a head copies.
        "copying": F.cosine_similarity(lab.anatomy.through_final_norm(moved), written, dim=-1).mean(-1),
        "gap": pairs.gap,
    }


def draw(before: Measures, after: Measures, heads: dict[str, tuple[int, int]]) -> Figure:
    """Draw all heads' attention before and after reward, and how much the named `heads` write."""
    figure, (left, right, bars) = panels(1, 3, (12, 2.9))
    for axis, when, measures, colour, width in (
        (left, "Before", before, GREY, -0.4),
        (right, "After", after, BLUE, 0.4),
    ):
        image = axis.imshow(measures["attention"], "Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
        axis.set(xlabel="head", ylabel="layer", xticks=range(12), yticks=range(4))
        axis.set_title(f"{when} reward: attention on this node's earlier moves", fontsize=10)
        sizes = [measures["size"][head] for head in heads.values()]
        bars.bar(list(heads), sizes, width, align="edge", color=colour, label=when)
    figure.colorbar(image)
    bars.set_title("How much they write about the move (norm)", fontsize=10)
    bars.legend(frameon=False)
    return figure


@torch.no_grad()
def main(output_dir: str) -> None:
    """Put back each part in turn, and write a table and a figure of the five heads that look most."""
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    measures, restored = {}, {}
    for part in PARTS:
        lab = put_back(pretrained, part)
        measures[part] = measure_heads(lab)
        success = sum(game.reward for game in lab.play(GAMES)) / GAMES
        restored[part] = {"history_gap": round(measures[part]["gap"].mean().item(), 1), "success": success}

    before, after = measures["the whole blocks"], measures["nothing"]
    attention = before["attention"].maximum(after["attention"])
    heads = {
        "L{}H{}".format(*head): head for head in sorted(lab.heads, key=lambda head: -attention[head])[:5]
    }
    kept = F.cosine_similarity(before["written"], after["written"], dim=-1).mean(-1)
    table = {}
    for name, head in heads.items():
        keys = ("attention", "size", "copying")
        row = {key: [round(side[key][head].item(), 2) for side in (before, after)] for key in keys}
        table[name] = {**row, "cosine_with_before": round(kept[head].item(), 2)}
    with OutputFolder(output_dir, "example").writing() as staging:
        chance = round(after["chance"].mean().item(), 2)
        write_json(staging / "gpt2_heads.json", {"chance": chance, "heads": table, "put_back": restored})
        save(draw(before, after, heads), staging / "gpt2_heads.png")


if __name__ == "__main__":
    main(sys.argv[1])
