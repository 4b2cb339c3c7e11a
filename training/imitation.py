"""The imitation baseline: TRL's `SFTTrainer` on games of DFS. Nowhere else is a model shown search."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count

import torch.nn.functional as F
from datasets import IterableDataset
from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import SFTConfig, SFTTrainer

from agents.families.backbones import backbone_of
from agents.policies.action_trie import BranchTable
from agents.rendering.base import Format
from agents.rollouts import SearcherAgent, rollout
from agents.trajectory import Contexts
from training.config import SFT_SETTINGS, PPOConfig
from training.preparing import add_to_history, prepare_agent
from training.rl.checkpoints import StopIfNotFinite
from training.rl.rates import set_rates
from training.rl.trl_seam import FiniteLoss
from training.tasks import StageTasks
from tree_tasks import Episode, Stream, Task, View, randomized_dfs
from tree_tasks.interfaces import UPDOWN


class ImitationTrainer(FiniteLoss, SFTTrainer):
    """Trains the small model to repeat the moves of DFS.

    Tasks, trained weights and their rates are as in `PPOTrainer`. The stages' trees take turns.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        args: PPOConfig,
        tokenizer: PreTrainedTokenizerBase,
        tasks: list[Task] | None,
    ) -> None:
        """Prepare the model in place as an agent, and set up `SFTTrainer` on endless games of DFS.

        The games are on the user's `tasks`, or else on fresh trees. It writes no checkpoints.
        """
        self.tasks = StageTasks.of(args, tasks)
        self.settings = args
        self.format, agent = prepare_agent(model, tokenizer, args, self.tasks.kinds, Episode, None)
        agent.imitation = True
        add_to_history(agent, "imitation", args.trained_depths)
        agent.attach(model)
        self.backbone = backbone_of(model)
        config = SFTConfig(
            tempfile.gettempdir(),
            **{name: getattr(args, name) for name in SFT_SETTINGS},
            save_strategy="no",
            max_length=None,
            activation_checkpointing=False,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            dataset_kwargs={"skip_prepare_dataset": True},
        )
        config.mixed_precision = args.mixed_precision
        games = IterableDataset.from_generator(partial(games_of_dfs, self.tasks, self.format))
        super().__init__(
            model,
            config,
            train_dataset=games,
            processing_class=tokenizer,
            callbacks=[StopIfNotFinite()],
        )

    @property
    def episodes(self) -> int:
        """How many games have been trained on."""
        batches = self.state.global_step * self.args.gradient_accumulation_steps
        return int(batches * self.args.per_device_train_batch_size)

    def compute_loss(
        self, model: PreTrainedModel, inputs: dict[str, Tensor], *_: object, **__: object
    ) -> Tensor:
        """Return the cross-entropy among the k + 1 actions, which is the distribution that PPO trains.

        Only the tokens of moves count, and the loss is divided by `gradient_accumulation_steps`.
        """
        ids = inputs["input_ids"]
        at_move = inputs["labels"][:, 1:] >= 0
        # A batch names the positions whose states are wanted, first in each row, and masks the rest.
        positions = at_move.int().argsort(descending=True, stable=True)[:, : int(at_move.sum(1).max())]
        mask = at_move.gather(1, positions)
        states = self.backbone.states(Contexts(ids, positions, mask))
        table = BranchTable()
        table.trie_of(self.format.calls(UPDOWN, View(self.settings.k)))
        logits = table.logits(model, states, ids.new_zeros(len(states)))
        actions = (ids[:, 1:][at_move, None] == table.tokens[0].to(ids.device)).int().argmax(1)
        loss: Tensor = F.cross_entropy(logits, actions) / self.args.gradient_accumulation_steps
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log the metrics, with the count of games as `PPOTrainer` has it."""
        super().log(logs | {"episodes": self.episodes}, start_time)

    def create_optimizer(self, model: PreTrainedModel | None = None) -> Optimizer:
        """Return TRL's optimizer, with the relative learning rates of PPO's first stage."""
        if self.optimizer is None:
            set_rates(super().create_optimizer(model), self.backbone, self.settings, lambda: 0)
        return self.optimizer


def games_of_dfs(tasks: StageTasks, format: Format) -> Iterator[dict[str, list[int]]]:
    """Yield the tokens of one game of randomized DFS after another. Only the moves have labels."""
    teacher = SearcherAgent("dfs", randomized_dfs)
    for index in count():
        task = tasks.draw(index % len(tasks.stages), index)
        (game,) = rollout(teacher, [Episode(task, Stream("imitation", tasks.seed, index))])
        rendering = format.render(game)
        labels = [label for turn in rendering.turns for label in (*turn.move, *[-100] * len(turn.seen))]
        yield {"input_ids": rendering.ids, "labels": labels}
