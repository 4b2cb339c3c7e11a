"""What the policies that can be trained share: they record what they sample, and can score it again."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder
from agents.families.backbones import backbone_of
from agents.policies.action_trie import IMPOSSIBLE, BranchTable
from agents.rendering.base import TrainedFormat
from agents.rollouts import Act, Agent, turns
from agents.trajectory import Choice, Trajectory
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import Task
from tree_tasks.game.transcript import Playable
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.updown import UPDOWN, require_updown


class TrainedPolicy(Agent):
    decisions_only = False
    """Whether tokens that are syntax, and all but certain, are left out of the trajectories."""

    def __init__(
        self,
        model: PreTrainedModel,
        format: TrainedFormat,
        *,
        interface: Interface = UPDOWN,
        temperature: float = 1.0,
        name: str = "policy",
        identity: Mapping[str, object] | None = None,
    ) -> None:
        self.model, self.format, self.temperature, self.name = model, format, temperature, name
        self.backbone = backbone_of(model)
        self.interface = interface
        self.table = BranchTable()
        self.batch_size = self.backbone.family.batch_size
        self._identity = identity or {}

    @abstractmethod
    def playing(self, episodes: Sequence[Playable], decoder: Decoder, recorder: "Recorder | None") -> Act: ...

    @abstractmethod
    def logits(
        self,
        states: Float[Tensor, "choice width"],
        branches: Int[Tensor, " choice"],
        options: Int[Tensor, " choice"],
    ) -> Float[Tensor, "choice option"]:
        """What sampling recorded for these choices, computed again."""

    @abstractmethod
    def log_probs(
        self, logits: Float[Tensor, "choice option"], options: Int[Tensor, " choice"]
    ) -> tuple[Float[Tensor, " choice"], Float[Tensor, "choice option"]]:
        """Of what was chosen, and of the options of the choice's branch among themselves."""

    def well_formed(self, logits: Float[Tensor, "choice option"]) -> Float[Tensor, " choice"]:
        """The log-probability of any of the branch's options. Only a model that writes freely can miss."""
        return logits.new_zeros(len(logits))

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.playing(episodes, self.backbone.decoder(), None)

    def sample(
        self, episodes: Sequence[Playable], decoder: Decoder | None = None, *, for_training: bool = False
    ) -> list[Trajectory]:
        """Play the episodes to their ends. `for_training` lets the backbone prepare for the loss."""
        for episode in episodes:
            if isinstance(episode, Episode):
                episode.default_to(self.interface)
        recorder = Recorder(episodes)
        trajectories = list[Trajectory]()
        with (
            self.backbone.sampling_to_train(trajectories, decisions_only=self.decisions_only)
            if for_training
            else nullcontext(decoder or self.backbone.decoder()) as decoder
        ):
            for _ in turns(self.playing(episodes, decoder, recorder), episodes):
                pass
            trajectories += recorder.trajectories()
        return trajectories

    def interface_for(self, *, queries: bool) -> Interface:
        return self.interface

    def check_interface(self, interface: Interface) -> None:
        if not self.backbone.family.reads_text:
            require_updown(interface)

    def check(self, task: Task) -> None:
        self.format.check(task)


class Recorder:
    """Gathers the choices of a batch of episodes, pass by pass."""

    def __init__(self, episodes: Sequence[Playable]) -> None:
        self._episodes = episodes
        self._steps = [episode.steps for episode in episodes]
        self._read: dict[int, Sequence[int]] = {}
        self._choices: list[list[Choice]] = [[] for _ in episodes]
        self._rows: list[int] = []
        self._logits: list[Tensor] = []
        self._states: list[Tensor] = []

    def add(
        self,
        read: Iterable[tuple[int, Sequence[int]]],
        branches: list[int],
        options: list[int],
        logits: Tensor,
        states: Tensor,
    ) -> None:
        """Each choice was made in a row, after reading those tokens. A row's choices come in order."""
        for (row, ids), branch, option in zip(read, branches, options, strict=True):
            self._choices[row].append(Choice(len(self._steps[row]), len(ids) - 1, branch, option))
            self._read[row] = ids
            self._rows.append(row)
        self._logits.append(logits)
        self._states.append(states)

    def trajectories(self) -> list[Trajectory]:
        order = torch.tensor(self._rows).argsort(stable=True)
        sizes = list(map(len, self._choices))
        width = self._logits[-1].shape[1]  # The policy's table can only have grown wider.
        padded = [
            logits
            if logits.shape[1] == width
            else F.pad(logits, (0, width - logits.shape[1]), value=IMPOSSIBLE)
            for logits in self._logits
        ]
        logits = torch.cat(padded)[order].split(sizes)
        states = torch.cat(self._states)[order].split(sizes)
        return [
            # A rendering may have gone on to grow the list that was read.
            Trajectory(
                episode, list(self._read[row][: choices[-1].position + 1]), choices, logits[row], states[row]
            )
            for row, (episode, choices) in enumerate(zip(self._episodes, self._choices, strict=True))
        ]
