"""Check our PPO against the `PPOTrainer` of TRL 1.12.0: `python -m benchmarks.trl_reference`.

The old trainer runs in a process with its own TRL, on a task of one move. It hands over its
samples, and its weights and losses at every epoch. Our trainer then computes the same quantities.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from agents.formats.vocabulary import build_tokenizer, keywords
from training import ModelRecipe, PPOConfig, PPOTrainer
from training.pretrain.small_model import build_model
from training.rl import batch as experience

TOLERANCE = 1e-5
K, NAMES = 3, 64


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.manual_seed(0)
        tokenizer = build_tokenizer(K, NAMES, 128)
        model = build_model(ModelRecipe(max_positions=128, base_steps=0), tokenizer, k=K, name_pool=NAMES)
        model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--target",
                folder / "site",
                "trl==1.12.0",
            ],
            check=True,
        )
        environment = os.environ | {
            "PYTHONPATH": str(folder / "site"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "TRL_EXPERIMENTAL_SILENCE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        subprocess.run(
            [sys.executable, Path(__file__).with_name("trl_reference_peer.py"), folder],
            check=True,
            env=environment,
        )

        plain: dict[str, Any] = {
            "entropy_coef": 0.0,
            "exploration_coef": 0.0,
            "advantage_std_floor": 0.0,
            "gamma": 0.9,
            "lam": 0.8,
        }
        trainer = PPOTrainer(
            model, PPOConfig(scratch, name_pool=NAMES, depths=[1], use_cpu=True, **plain), tokenizer
        )
        trainer.current_gradient_accumulation_steps = 1
        worst = _compare(trainer, [load_file(path) for path in sorted(folder.glob("epoch-*.safetensors"))])
    print(f"Largest difference: {worst:.1e} (tolerance {TOLERANCE:g}).")
    return int(not worst <= TOLERANCE)


@torch.no_grad()
def _compare(trainer: PPOTrainer, epochs: list[dict[str, torch.Tensor]]) -> float:
    ids, model, worst = epochs[0]["ids"], trainer.model, 0.0
    zeros = torch.zeros(len(ids), 1, dtype=torch.long)
    batch = {
        "input_ids": ids[:, :-1],
        "token_mask": ids[:, :-1] >= 0,
        "choice_mask": zeros == 0,
        "step_mask": zeros == 0,
        "positions": zeros + ids.shape[1] - 2,
        "branches": zeros,
        "steps": zeros,
        "options": ids[:, -1:] - keywords(K).index("up()"),
        "rewards": epochs[0]["rewards"][:, None],
    }
    for number, theirs in enumerate(epochs):
        model.load_state_dict({name: theirs[name] for name in model.state_dict()})
        if number == 0:
            scores = experience.score(trainer.policy, model, batch)
            batch |= {"log_probs": scores.log_probs, "values": scores.values}
            trainer.assign_credit(batch)
        losses = []
        for trainer.args.vf_coef in (0.0, 1.0):
            losses.append(trainer.compute_loss(model, batch))
        ours = {
            "advantages": batch["advantages"],
            "policy_loss": losses[0],
            "value_loss": losses[1] - losses[0],
        }
        gaps = {name: float((value - theirs[name]).abs().max()) for name, value in ours.items()}
        worst = max(worst, *gaps.values())
        print(
            f"epoch {number}: policy loss {losses[0]:.6f}, clipped {theirs['clipped']:.0%}; differences:",
            ", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items()),
        )
    return worst if len(epochs) > 1 else float("inf")


if __name__ == "__main__":
    sys.exit(main())
