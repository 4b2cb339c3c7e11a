"""What a saved agent says about itself in its config.json, and the table of what each family has.

This module imports no torch, so all of it is known before a model is loaded.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from tree_tasks import Episode, Interface, TaskFamily
from tree_tasks.errors import require_one_of, warn
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import NAME_POOL, RAGGED
from tree_tasks.interfaces.base import UPDOWN, require_updown
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.storage import migrations
from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMATS = ("compact", "chat")
"""The formats that a user can choose to train in."""


class AnalysisSize(NamedTuple):
    """How much the analysis of a model does by default."""

    depth: int
    probes: int
    episodes: int


class Family(NamedTuple):
    """What the models of one family can do, and their defaults."""

    from_scratch: bool = False
    """Whether this package builds them. They are so small that one CPU thread is faster than a GPU."""
    reads_text: bool = True
    """Otherwise they have one token for each word of `updown`, and are built for one k."""
    writes_calls: bool = False
    """Whether they write their calls freely, in a chat. Otherwise they choose among the calls of a turn."""
    stock_architecture: bool = True
    """Whether `transformers` runs them without this package."""
    batch_size: int = 32
    """How many episodes they play at once."""
    max_eval_depth: int = 3
    """The deepest trees in the evaluation at the end of a run."""
    analysis: AnalysisSize = AnalysisSize(depth=2, probes=32, episodes=48)
    license: str | None = None
    """The licence of their weights, unless they inherit one."""


PRETRAINED = Family()
"""A language model that reads the compact transcript in its own tokens, or that was not trained here."""
SINGLE_TOKENS = Family(reads_text=False)
"""A language model that was given a vocabulary of one token a word."""
CHAT = Family(writes_calls=True)
"""A language model that was trained in the chat format."""
SMALL = Family(
    from_scratch=True,
    reads_text=False,
    batch_size=128,
    max_eval_depth=5,
    analysis=AnalysisSize(depth=3, probes=64, episodes=200),
    license="apache-2.0",
)
"""The small transformer of the default run."""
PAPER = SMALL._replace(stock_architecture=False, batch_size=256, max_eval_depth=4)
"""The paper's model of two heads."""


class TrainingStage(TypedDict, total=False):
    """One stage that an agent's weights went through."""

    trainer: str
    """`PPO`, `GRPO`, `imitation`, or `unrecorded`."""
    depths: list[int]
    interface: str
    environment: str | None
    reward_funcs: list[str]
    memory: str
    base_model: str | None
    """The Hub model that it started from, if any."""
    preparation: dict[str, object]
    """The settings of what its run did to the model first."""


@dataclass
class AgentConfig:
    """The `tree_tasks` entry of a model's config.json. A model without one was not trained here."""

    k: int
    name_pool: int | None = None
    """The size of a vocabulary with one token a word. None if the model spells names in its own tokens."""
    kind: str = "pretrained"
    format: str = "compact"
    base: bool = False
    """Whether it is a recall base."""
    base_sha256: str | None = None
    """The hash that a recall base's weights had when recall training ended."""
    environment: str | None = None
    """The variant that it was trained in, if any."""
    reward_funcs: list[str] = field(default_factory=list)
    """What paid it in place of the goal, if anything."""
    memory: str = ALL
    """The memory that it was trained under."""
    imitation: bool = False
    """Whether it was shown games of DFS, which makes it a baseline."""
    interface: str = UPDOWN.name
    """The one that it plays in by default."""
    other_interfaces: list[str] = field(default_factory=list)
    """Those that its training mixed in."""
    prompt: dict[str, str] = field(default_factory=dict)
    """Its rules, tools and a first observation, for stock tools, unless they are the default ones.

    The tools are JSON text, because saving a config sorts its keys, and that would change the prompt.
    """
    history: list[TrainingStage] = field(default_factory=list)
    """From the earliest stage on."""

    @classmethod
    def read(cls, stored: JsonObject | None, folder: Path | None = None) -> "AgentConfig | None":
        """Return the config from a `tree_tasks` entry of any release, or None if there is no entry.

        `folder` is where it was saved. An unknown kind or format is refused.
        """
        if stored is None:
            return None
        stored = migrations.agent_config(stored, folder)
        config = cls(**{spec.name: stored[spec.name] for spec in fields(cls) if spec.name in stored})
        require_one_of(("small", "paper", "pretrained"), kind=config.kind)
        require_one_of((*FORMATS, "transition"), format=config.format)
        return config

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "AgentConfig | None":
        """Return the config of a loaded model, if it has one."""
        folder = Path(model.name_or_path) if model.name_or_path else None
        return cls.read(getattr(model.config, "tree_tasks", None), folder)

    @classmethod
    def saved_in(cls, folder: Path) -> "AgentConfig | None":
        """Return the config of the model in that folder, if it has one."""
        return cls.read(read_json(folder / "config.json").get("tree_tasks"), folder)

    def attach(self, model: "PreTrainedModel") -> None:
        """Store the fields that are set as `model.config.tree_tasks`, so that they are saved with it."""
        filled = {name: value for name, value in vars(self).items() if value or name == "name_pool"}
        model.config.tree_tasks = {"format_version": FORMAT_VERSION, **filled}

    @property
    def family(self) -> Family:
        """The `Family` that follows from its kind or, if it is pretrained, from its format and vocabulary."""
        if self.kind != "pretrained":
            return PAPER if self.kind == "paper" else SMALL
        if self.format == "chat":
            return CHAT
        return SINGLE_TOKENS if self.name_pool else PRETRAINED

    @property
    def interface_names(self) -> list[str]:
        """All the interfaces that it was trained in, its default first."""
        return [self.interface, *self.other_interfaces]

    def interface_to_play(self, chosen: InterfaceInput) -> Interface:
        """Return the chosen interface, or else the agent's own. Refuse one that it cannot read."""
        interface = load_interface(chosen, self.interface)
        if not self.family.reads_text:
            require_updown(interface)
        return interface

    def trained_in(self, interfaces: Sequence[Interface], *, ragged: bool = False) -> "AgentConfig":
        """Return a copy that records training in these interfaces, of which the first is its default."""
        first, *others = interfaces
        is_default = first is UPDOWN and not (ragged or others)
        return replace(
            self,
            interface=first.name,
            other_interfaces=[other.name for other in others],
            prompt={} if is_default else self._prompt_in(first, ragged),
        )

    def was_trained_in(self, interface: Interface) -> bool:
        """Return whether it was trained in the interface.

        Its own is recognised by the prompt that it shows, whatever the class is called now.
        """
        if not self.prompt:
            return interface.name in self.interface_names
        is_own = any(self.prompt == self._prompt_in(interface, ragged) for ragged in (False, True))
        return is_own or interface.name in self.other_interfaces

    def departures(self) -> JsonObject:
        """Return how its training differed from the standard experiment, as a dictionary that may be empty.

        The keys are `trained_in` (a variant), `reward_funcs`, `imitation` and `earlier_training`, each only
        if set.
        """
        departures = {
            "trained_in": self.environment,
            "reward_funcs": self.reward_funcs,
            "imitation": self.imitation,
            "earlier_training": [
                stage for stage in self.history[:-1] if stage["environment"] or stage["reward_funcs"]
            ],
        }
        return {name: value for name, value in departures.items() if value}

    def _prompt_in(self, interface: Interface, ragged: bool) -> dict[str, str]:
        """Return the field `prompt` for the interface: its rules, tools as JSON and a first observation."""
        trees = TaskFamily(1, self.k, RAGGED if ragged else "perfect", name_pool=max(NAME_POOL, self.k + 1))
        return {
            "rules": interface.rules(self.k, False, ragged),
            "tools": json.dumps(interface.tools(self.k)),
            "observation": interface.show(Episode(trees.task(0, 0, "train")).view()),
        }


def family_of_agent(config: AgentConfig | None) -> Family:
    """Return `config.family`, or `PRETRAINED` if the config is None, as for a model not trained here."""
    return config.family if config else PRETRAINED


def warn_of_other_environment(name: str, trained_in: str | None, playing: str | None) -> None:
    """Warn if an agent was trained in a variant of the environment, and now plays in another or in none."""
    if trained_in not in (None, playing):
        warn(f"{name} was trained in the variant {trained_in}, but plays without it; give environment.")
