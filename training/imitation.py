"""The imitation baseline: TRL's `SFTTrainer` on games of DFS. Nowhere else is a model shown search."""

import tempfile
from collections.abc import Iterator
from itertools import count

import torch.nn.functional as F
from datasets import IterableDataset
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from agents.families.backbones import backbone_of
from agents.policies.action_trie import BranchTable
from agents.policies.trajectory import Batch
from agents.rendering.base import TrainedFormat
from agents.rollouts import SearcherAgent, rollout
from training.config import IMITATION_USES, PPOConfig
from training.history import add_stage
from training.preparing import prepare_agent
from training.rl.callbacks import StopIfNotFinite
from training.rl.rates import set_rates
from training.rl.trl_seam import FiniteLoss
from training.tasks import StageTasks
from tree_tasks import Episode, Stream, Task, randomized_dfs
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.updown import UPDOWN


class ImitationTrainer(FiniteLoss, SFTTrainer):
    """Tasks, trained weights and their rates are as in `PPOTrainer`. The stages' trees take turns."""

    environment = Episode

    def __init__(
        self,
        model: PreTrainedModel,
        args: PPOConfig,
        tokenizer: PreTrainedTokenizerBase,
        tasks: list[Task] | None,
        callbacks: list[TrainerCallback],
    ) -> None:
        self.tasks = StageTasks.of(args, tasks)
        self.recipe = args
        self.format, agent = prepare_agent(model, tokenizer, args, self.tasks.kinds, Episode, None)
        agent.imitation = True
        agent.environment = None
        agent.reward_funcs = []
        add_stage(agent, "imitation", [trees.depth for stage in args.mixtures for trees in stage.trees])
        agent.attach(model)
        self.backbone = backbone_of(model)
        config = SFTConfig(
            tempfile.gettempdir(),
            **{name: getattr(args, name) for name in IMITATION_USES},
            save_strategy="no",
            max_length=None,
            activation_checkpointing=False,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        config.mixed_precision = args.mixed_precision
        games = IterableDataset.from_generator(
            games_of_dfs,
            gen_kwargs={
                "source": self.tasks,
                "stages": len(args.depths),
                "format": self.format,
                "seed": args.seed,
            },
        )
        super().__init__(
            model,
            config,
            train_dataset=games,
            processing_class=tokenizer,
            callbacks=[StopIfNotFinite(), *callbacks],
        )
        self.remove_callback(PrinterCallback)

    @property
    def episodes(self) -> int:
        steps: int = self.state.global_step * self.args.gradient_accumulation_steps
        return steps * self.recipe.per_device_train_batch_size

    def compute_loss(
        self, model: PreTrainedModel, inputs: dict[str, Tensor], *_: object, **__: object
    ) -> Tensor:
        """Cross-entropy among the k + 1 actions, which is the distribution that PPO trains."""
        ids = inputs["input_ids"]
        moves = inputs["labels"][:, 1:] >= 0
        positions = moves.int().argsort(descending=True, stable=True)[:, : int(moves.sum(1).max())]
        chosen = moves.gather(1, positions)
        unused = positions * 0
        states = self.backbone.states(
            Batch(ids, inputs["attention_mask"].bool(), unused, positions, unused, unused, chosen, chosen)
        )
        table = BranchTable()
        table.trie_of(self.format.calls(UPDOWN, View(self.recipe.k)))
        logits = table.logits(model, states, ids.new_zeros(len(states)))
        taken = (ids[:, 1:][moves, None] == table.tokens[0].to(ids.device)).int().argmax(1)
        loss: Tensor = F.cross_entropy(logits, taken) / self.args.gradient_accumulation_steps
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | {"episodes": self.episodes}, start_time)

    def create_optimizer(self, model: PreTrainedModel | None = None) -> Optimizer:
        if self.optimizer is None:
            set_rates(super().create_optimizer(model), self.backbone, self.recipe, lambda: 0)
        return self.optimizer

    def _send_telemetry(self) -> None:
        """Training needs no network."""


def games_of_dfs(
    source: StageTasks, stages: int, format: TrainedFormat, seed: int
) -> Iterator[dict[str, list[int]]]:
    """Only the moves have labels."""
    teacher = SearcherAgent("dfs", randomized_dfs)
    for index in count():
        (game,) = rollout(
            teacher, [Episode(source.draw(index % stages, index), Stream("imitation", seed, index))]
        )
        rendering = format.render(game)
        labels = [label for turn in rendering.turns for label in (*turn.move, *[-100] * len(turn.seen))]
        yield {"input_ids": rendering.ids, "labels": labels}
