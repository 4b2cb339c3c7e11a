"""What a saved agent says about itself, in the `tree_tasks` entry of its config.json."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from agents.families.family import PRETRAINED, Family, family_of
from tree_tasks.errors import require_one_of, warn
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import NAME_POOL, RAGGED, TaskFamily
from tree_tasks.interfaces import UPDOWN, Interface
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.interfaces.updown import require_updown
from tree_tasks.storage import migrations
from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel


KINDS = ("small", "paper", "pretrained")
FORMATS = ("compact", "chat")


class Training(TypedDict, total=False):
    """One stage that an agent's weights went through."""

    trainer: str
    """`PPO`, `GRPO`, `imitation`, or `unrecorded`."""
    depths: list[int]
    interface: str
    environment: str | None
    reward_funcs: list[str]
    base_model: str | None
    """The Hub model that it started from, if any."""
    preparation: dict[str, object]
    """The settings of what its run did to the model first."""


@dataclass
class AgentConfig:
    """The `tree_tasks` entry of a model's config.json. A model without one is not an agent of ours."""

    k: int
    name_pool: int | None = None
    """The size of a vocabulary with one token a word. None if the model spells names in its own tokens."""
    kind: str = "pretrained"
    format: str = "compact"
    base: bool = False
    """Whether it is a recall base, which had this hash when recall training ended."""
    base_sha256: str | None = None
    environment: str | None = None
    """The variant that it was trained in, if any."""
    reward_funcs: list[str] = field(default_factory=list)
    """What paid it in place of the goal, if anything."""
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
    history: list[Training] = field(default_factory=list)
    """From the earliest stage on."""

    @classmethod
    def read(cls, stored: JsonObject | None, folder: Path | None = None) -> "AgentConfig | None":
        """`folder` is where it was saved, if that is known."""
        if stored is None:
            return None
        stored = migrations.agent_config(stored, folder)
        config = cls(**{spec.name: stored[spec.name] for spec in fields(cls) if spec.name in stored})
        require_one_of(KINDS, kind=config.kind)
        require_one_of((*FORMATS, "transition"), format=config.format)
        return config

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "AgentConfig | None":
        return cls.read(
            getattr(model.config, "tree_tasks", None),
            Path(model.name_or_path) if model.name_or_path else None,
        )

    @classmethod
    def saved_in(cls, folder: Path) -> "AgentConfig | None":
        return cls.read(read_json(folder / "config.json").get("tree_tasks"), folder)

    @property
    def family(self) -> Family:
        return family_of(self.kind, self.format, single_tokens=bool(self.name_pool))

    @property
    def interface_names(self) -> list[str]:
        return [self.interface, *self.other_interfaces]

    def interface_to_play(self, given: InterfaceInput) -> Interface:
        """The one given, or else its own."""
        interface = load_interface(given, self.interface)
        if not self.family.reads_text:
            require_updown(interface)
        return interface

    def trained_in(self, interfaces: Sequence[Interface], *, ragged: bool = False) -> "AgentConfig":
        first, *others = interfaces
        prompt = {} if first is UPDOWN and not (ragged or others) else _first_prompt(first, self.k, ragged)
        return replace(
            self, interface=first.name, other_interfaces=[other.name for other in others], prompt=prompt
        )

    def was_trained_in(self, interface: Interface) -> bool:
        """Its own interface is known by what it shows, whatever the class is called now."""
        if self.prompt and self.prompt in (
            _first_prompt(interface, self.k, ragged) for ragged in (False, True)
        ):
            return True
        return interface.name in (self.other_interfaces if self.prompt else self.interface_names)

    def departures(self) -> dict[str, Any]:
        """How its training differed from the standard experiment. Results and cards state these."""
        found = {
            "trained_in": self.environment,
            "reward_funcs": self.reward_funcs,
            "imitation": self.imitation,
            "earlier_training": [
                each for each in self.history[:-1] if each["environment"] or each["reward_funcs"]
            ],
        }
        return {name: value for name, value in found.items() if value}

    def attach(self, model: "PreTrainedModel") -> None:
        filled = {name: value for name, value in vars(self).items() if value or name == "name_pool"}
        model.config.tree_tasks = {"format_version": FORMAT_VERSION, **filled}


def warn_of_other_environment(name: str, trained_in: str | None, playing: str | None) -> None:
    if trained_in not in (None, playing):
        warn(f"{name} was trained in the variant {trained_in}, but plays without it; give environment.")


def _first_prompt(interface: Interface, k: int, ragged: bool) -> dict[str, str]:
    family = TaskFamily(1, k, RAGGED if ragged else "perfect", name_pool=max(NAME_POOL, k + 1))
    return {
        "rules": interface.rules(k, False, ragged),
        "tools": json.dumps(interface.tools(k)),
        "observation": interface.show(Episode(family.task(0, 0, "train")).view()),
    }


def family_of_agent(config: AgentConfig | None) -> Family:
    return config.family if config else PRETRAINED
