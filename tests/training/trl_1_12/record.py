"""Records what TRL 1.12.0's `PPOTrainer` computes on a task of one move, for test_trl_reference.py.

pip install --no-deps --target /tmp/trl trl==1.12.0
PYTHONPATH=/tmp/trl python tests/training/trl_1_12/record.py
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import trl
from datasets import Dataset
from safetensors.torch import save_file
from transformers import PrinterCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer

from agents.rendering.words import build_tokenizer
from training.options import ModelRecipe
from training.pretrain.small_model import build_model

EPISODES, EPOCHS = 64, 4


class Scorer(torch.nn.Module):
    """What that trainer takes as a reward or value model: a trunk, and `score` on its last states."""

    base_model_prefix = "transformer"

    def __init__(self, transformer: torch.nn.Module, score: torch.nn.Module) -> None:
        super().__init__()
        self.transformer, self.score = transformer, score


class Referee(torch.nn.Module):
    """Pays 1 for one particular move."""

    def __init__(self, token: int) -> None:
        super().__init__()
        self.token = token

    def forward(self, input_ids: torch.Tensor, **_: Any) -> Any:
        return SimpleNamespace(hidden_states=[(input_ids == self.token).float()[..., None]])


def main(folder: Path, scratch: str) -> None:
    if trl.__version__ != "1.12.0":
        raise RuntimeError(f"expected TRL 1.12.0, not {trl.__version__}")
    torch.manual_seed(0)
    tokenizer, sizes = (
        build_tokenizer(3, 128, 32),
        ModelRecipe(hidden_size=16, mlp_size=8, name_size=8, max_positions=32, base_steps=0),
    )
    policy, reference = (build_model(sizes, tokenizer, k=3, name_pool=128) for _ in range(2))
    actions = tokenizer.convert_tokens_to_ids(["up()", "down(1)", "down(2)", "down(3)"])
    others = torch.full((len(tokenizer),), -1e4).index_fill(0, torch.tensor(actions), 0)
    for model in (policy, reference):  # Our policy is a softmax over the actions alone.
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + others)
    policy.transformer.wpe.requires_grad_(False)  # As in our model, the positions stay zero.
    torch.manual_seed(0)
    critic = Scorer(policy.transformer, torch.nn.Linear(policy.config.hidden_size, 1))
    prompts = Dataset.from_dict(
        {"input_ids": [tokenizer.encode(f"open n{number}") for number in range(EPISODES)]}
    )
    config = PPOConfig(
        str(scratch),
        per_device_train_batch_size=EPISODES,
        total_episodes=EPISODES,
        num_ppo_epochs=EPOCHS,
        response_length=1,
        temperature=1.0,
        kl_coef=0.0,
        cliprange=0.2,
        cliprange_value=1e9,
        gamma=0.9,
        lam=0.8,
        learning_rate=2e-2,
        num_sample_generations=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = PPOTrainer(
        config,
        tokenizer,
        policy,
        reference,
        Scorer(Referee(actions[2]), torch.nn.Identity()),
        prompts,
        critic,
        eval_dataset=prompts,
    )
    trainer.remove_callback(PrinterCallback)
    backward = trainer.accelerator.backward

    def record(loss: torch.Tensor) -> None:
        loop = sys._getframe(1).f_locals  # Its training loop is one function, and returns none of this.
        found = {
            "ids": loop["query_responses"],
            "rewards": loop["scores"],
            "advantages": loop["advantages"],
            "policy_loss": loop["pg_loss"],
            "value_loss": loop["vf_loss"],
            "clipped": (loop["pg_losses2"] > loop["pg_losses"]).float().mean(),
            **policy.state_dict(),
            **critic.score.state_dict(prefix="value_head."),
        }
        save_file(
            {name: value.detach().clone() for name, value in found.items()},
            folder / f"epoch-{loop['ppo_epoch_idx']}.safetensors",
        )
        backward(loss)

    trainer.accelerator.backward = record
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(__file__).parent, scratch)
