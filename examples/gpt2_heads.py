"""Did reward recruit distilgpt2's induction heads, or build new ones?

    python examples/gpt2_heads.py OUTPUT_DIR

It compares `bundled-gpt2` with the same model whose blocks are put back as pretraining left them.
"""

import re
import sys
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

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


def put_back(pretrained: Any, part: str) -> Lab:
    lab = Lab("bundled-gpt2", depth=DEPTH)
    (pattern, columns) = PARTS[part]
    for name, weight in lab.model.transformer.h.named_parameters():
        if re.search(pattern, name):
            weight[..., columns] = pretrained.transformer.h.get_parameter(name)[..., columns]
    return lab


def what_heads_do(lab: Lab) -> dict[str, torch.Tensor]:
    """Where each head looks, and how what it writes changes when an earlier move takes another child."""
    pairs = lab.pairs("history", PAIRS, "confirmation")
    one, other = pairs.probes, pairs.counterfactuals
    matrices = torch.stack([lab.anatomy.output_weights(layer) for layer in range(lab.anatomy.layers)])
    written = torch.einsum("lphd,lhdw->lhpw", (one.outputs - other.outputs)[:, :, 0], matrices)
    actions = lab.model.get_input_embeddings().weight[lab.trie.branches[0].options]
    moved = (one.tried.float() - other.tried.float()) @ actions
    return {
        "attention": one.attention_on("earlier_moves").mean(-1),
        "chance": one.chance("earlier_moves").mean(-1),
        "written": written,
        "size": written.norm(dim=-1).mean(-1),
        # In GPT-2 a token's embedding is also its output row, so this is how much a head copies.
        "copying": F.cosine_similarity(lab.anatomy.through_final_norm(moved), written, dim=-1).mean(-1),
        "gap": pairs.gap.mean(),
    }


def draw(before: Any, after: Any, heads: list[tuple[int, int]]) -> Figure:
    figure, (*maps, bars) = panels(1, 3, (12, 2.9))
    for axis, title, found in zip(maps, ("Before", "After"), (before, after), strict=True):
        image = axis.imshow(found["attention"], cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
        axis.set(xlabel="head", ylabel="layer", xticks=range(12), yticks=range(4))
        axis.set_title(f"{title} reward: attention on this node's earlier moves", fontsize=10)
    figure.colorbar(image, ax=maps[1])
    for shift, label, colour, found in ((-0.2, "before", GREY, before), (0.2, "after", BLUE, after)):
        sizes = [found["size"][head] for head in heads]
        bars.bar(torch.arange(len(heads)) + shift, sizes, 0.4, color=colour, label=label)
    bars.set_xticks(range(len(heads)), [f"L{layer}H{head}" for layer, head in heads])
    bars.set_title("How much they write about the move (norm)", fontsize=10)
    bars.legend(frameon=False)
    return figure


@torch.no_grad()
def main(output_dir: str) -> None:
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    found, restored = {}, {}
    for part in PARTS:
        found[part] = what_heads_do(lab := put_back(pretrained, part))
        success = sum(game.reward for game in lab.play(GAMES)) / GAMES
        restored[part] = {"history_gap": round(float(found[part]["gap"]), 1), "success": success}
    before, after = found["the whole blocks"], found["nothing"]
    heads = sorted(lab.heads, key=lambda head: -max(before["attention"][head], after["attention"][head]))[:5]
    kept = F.cosine_similarity(before["written"], after["written"], dim=-1).mean(-1)
    table = {
        "L{}H{}".format(*head): {
            **{
                key: [round(float(each[key][head]), 2) for each in (before, after)]
                for key in ("attention", "size", "copying")
            },
            "cosine_with_before": round(float(kept[head]), 2),
        }
        for head in heads
    }
    with OutputFolder(output_dir, "example").writing() as staging:
        chance = round(float(after["chance"].mean()), 2)
        write_json(staging / "gpt2_heads.json", {"chance": chance, "heads": table, "put_back": restored})
        save(draw(before, after, heads), staging / "gpt2_heads.png")


if __name__ == "__main__":
    main(sys.argv[1])
