"""What the three policies share: a turn's prompts, the limit of the context, and recording for training."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder, context_length
from agents.families.backbones import backbone_of
from agents.families.config import AgentConfig
from agents.policies.action_trie import IMPOSSIBLE, BranchTable, sample
from agents.rendering.base import Calls, Format
from agents.rollouts import Act, Agent, Description, turns
from agents.trajectory import Choice, Trajectory
from tree_tasks import FORGET, Episode, Interface, Move, Outcome, Task
from tree_tasks.game.episode import Playable, move_of
from tree_tasks.game.memory import ALL, OWN
from tree_tasks.interfaces.base import UPDOWN, require_updown


@dataclass(eq=False, repr=False)
class Policy(Agent):
    """A language model that reads episodes in a format. A subclass says how it comes to a move."""

    model: PreTrainedModel
    format: Format
    interface: Interface = UPDOWN
    temperature: float = 1.0
    max_new_tokens: int | None = None
    """The limit on a reply, for a policy that writes one. None if neither a user nor training chose one."""
    details: Description = field(default_factory=dict)
    """What results record about the model and its prompt, beside how it acts."""

    name = "policy"
    mode = ""
    """The value of `--mode` that asks for this policy."""
    decisions_only = False
    """Whether written tokens that are syntax, and all but certain, are left out of trajectories."""

    def __post_init__(self) -> None:
        """Derive the backbone, batch size and context length, and note if the model was trained here."""
        self.backbone = backbone_of(self.model)
        self.batch_size = self.backbone.family.batch_size
        self.context = context_length(self.model)
        self.table = BranchTable()
        self.modules = list(self.model.modules())
        self.is_trained = AgentConfig.of(self.model) is not None
        self.keeps_interface = self.is_trained and not self.backbone.family.writes_calls

    @abstractmethod
    def choose(self, player: "Player") -> dict[int, Move]:
        """Return a move for each row that has a prompt in the player's current turn."""

    def room_needed(self, calls: Calls) -> int:
        """Return how many tokens of the context must be free after the prompt, to make one of these calls."""
        return max(map(len, calls))

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Return the `Player` that moves in this batch of episodes."""
        return Player(self, episodes, self.backbone.decoder())

    def sample(self, episodes: Sequence[Playable], decoder: Decoder | None = None) -> list[Trajectory]:
        """Play the episodes to their ends, and return what the model read and chose in each."""
        for episode in episodes:
            if isinstance(episode, Episode):
                episode.default_to(self.interface)
        recorder = Recorder(episodes)
        for _ in turns(Player(self, episodes, decoder or self.backbone.decoder(), recorder), episodes):
            pass
        return recorder.trajectories()

    def describe(self) -> Description:
        """Return what results record about the model, and about how it acts."""
        return self.details | {"mode": self.mode, "prompt": self.format.name, "temperature": self.temperature}

    def first_prompt(self, episode: Episode) -> str | None:
        """Return the text that the model reads before its first move, or None if it is told no rules.

        That is so for every agent that was trained here, except in the chat format.
        """
        if self.is_trained and not self.backbone.family.writes_calls:  # It is told no rules.
            return None
        return str(self.format.tokenizer.decode(self.format.render(episode.default_to(self.interface)).ids))

    def check_interface(self, interface: Interface) -> None:
        """Refuse any interface but `updown` for a model that has only its words."""
        if not self.backbone.family.reads_text:
            require_updown(interface)

    def check(self, task: Task) -> None:
        """Refuse a task that the format cannot show."""
        self.format.check(task, whole=False)

    def check_size(self, task: Task) -> None:
        """Refuse a tree with more nodes than the model has names."""
        self.format.check(task)


class Player:
    """A policy at play in one batch of episodes, each of which is a *row*. Calling it plays a turn."""

    def __init__(
        self,
        policy: Policy,
        episodes: Sequence[Playable],
        decoder: Decoder,
        recorder: "Recorder | None" = None,
    ) -> None:
        """Start each episode's rendering, take any fast decoder, and note which rows limit their memory."""
        self.policy = policy
        self.episodes = episodes
        self.decoder = decoder
        self.recorder = recorder
        self.renderings = list(map(policy.format.render, episodes))
        memories = [episode.memory.kind for episode in episodes]
        self.shortcut = policy.backbone.shortcut(len(episodes), limited_memory=set(memories) != {ALL})
        self._may_forget = {row for row, kind in enumerate(memories) if kind == OWN}
        self._unable = set() if policy.format.can_forget else self._may_forget
        """The rows that need the tool `forget`, if the model has no word for it."""
        self.prompts: dict[int, list[int]] = {}
        """What each row that moves in this turn has read."""
        self.calls: dict[int, Calls] = {}
        """The calls that each of those rows could make."""
        self.branches: dict[int, int] = {}
        """The branch of its trie at which each row stands, while a `ConstrainedPolicy` chooses."""

    @torch.no_grad()
    def __call__(self, live: list[int]) -> list[Move]:
        """Return the policy's move for each of these rows. Each prompt's tokens count in its episode.

        A row whose context is full, or that needs `forget` and has no word for it, gets a move that ends its
        game.
        """
        self.prompts = {}
        calls, room = None, 0
        for row in live:
            prompt, self.calls[row] = self.renderings[row].latest()
            if self.calls[row] is not calls:  # In a format of words, all rows have the same.
                calls = self.calls[row]
                room = self.policy.context - self.policy.room_needed(calls)
            if len(prompt) <= room and row not in self._unable:
                self.prompts[row] = prompt
                self.episodes[row].prompt_tokens += len(prompt)
        moves = self.policy.choose(self) if self.prompts else {}
        moves |= dict.fromkeys(self._unable, Move(None, Outcome.UNABLE, "It has no word for forget()."))
        return [moves.get(row) or Move(None, Outcome.CONTEXT_FULL) for row in live]

    def sample(self, rows: Collection[int], logits: Tensor) -> dict[int, int]:
        """Sample an option for each of the rows from its logits, by a draw from its episode's own stream."""
        draws = [self.episodes[row].stream.random() for row in rows]
        return dict(zip(rows, sample(logits, draws, self.policy.temperature).tolist(), strict=True))

    def make_call(self, row: int, action: int) -> Move:
        """Return the move for the row's call of that index, and add its tokens to `reply_tokens`.

        Under the memory `own:N`, the last call is `FORGET`.
        """
        self.episodes[row].reply_tokens += len(self.calls[row][action])
        forgets = row in self._may_forget and action == len(self.calls[row]) - 1
        return move_of(FORGET if forgets else action)


class Recorder:
    """Gathers the choices of a batch of episodes, pass by pass, and makes trajectories of them."""

    def __init__(self, episodes: Sequence[Playable]) -> None:
        self._episodes = episodes
        self._read: dict[int, list[int]] = {}
        self._earlier: list[list[int]] = [[] for _ in episodes]
        """The tokens of each row's contexts before the one in `_read`."""
        self._choices: list[list[Choice]] = [[] for _ in episodes]
        self._rows: list[int] = []
        self._logits: list[Tensor] = []
        self._states: list[Tensor] = []

    def add(self, choices: Iterable[tuple[int, list[int], int, int]], logits: Tensor, states: Tensor) -> None:
        """Record one pass. Each choice is its row, the tokens read before it, its branch and its option."""
        for row, ids, branch, option in choices:
            episode, earlier = self._episodes[row], self._earlier[row]
            if episode.memory.kind != ALL:
                ids, before = list(ids), self._read.get(row, [])
                if ids[: len(before)] != before:
                    earlier += before
            start = len(earlier)
            self._choices[row].append(Choice(len(episode.steps), start + len(ids) - 1, branch, option, start))
            self._read[row] = ids
            self._rows.append(row)
        self._logits.append(logits)
        self._states.append(states)

    def trajectories(self) -> list[Trajectory]:
        """Return the trajectory of each episode."""
        by_row = torch.tensor(self._rows).argsort(stable=True)
        sizes = list(map(len, self._choices))
        width = self._logits[-1].shape[1]  # The policy's table of branches can only have grown wider.
        padded = [F.pad(logits, (0, width - logits.shape[1]), value=IMPOSSIBLE) for logits in self._logits]
        logits = torch.cat(padded)[by_row].split(sizes)
        states = torch.cat(self._states)[by_row].split(sizes)
        ids = [earlier + self._read[row] for row, earlier in enumerate(self._earlier)]
        return [
            # The list that was read may have grown since, with the rendering.
            Trajectory(episode, ids[row][: choices[-1].position + 1], choices, logits[row], states[row])
            for row, (episode, choices) in enumerate(zip(self._episodes, self._choices, strict=True))
        ]
