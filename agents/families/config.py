"""What a saved agent says about itself, and all that follows from the kind of model it is."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, TypedDict

from tree_tasks.errors import InputError, require_one_of, warn
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import TaskFamily
from tree_tasks.interfaces import UPDOWN, Interface, InterfaceInput, View, load_interface
from tree_tasks.storage.files import FORMAT_VERSION, check_version

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class ModelKind:
    """The defaults for a kind of model, which are known before it is loaded. Its `Backbone` runs it."""

    tiny: bool
    """Whether it is one of our own, for which one CPU thread is faster than launching kernels on a GPU."""
    batch_size: int
    deepest_evaluation: int
    analysis: tuple[int, int, int]
    """The default depth, probes and episodes."""
    license: str | None


FORMATS = ("compact", "chat")
KINDS = {
    "small": ModelKind(
        True, batch_size=128, deepest_evaluation=5, analysis=(3, 64, 200), license="apache-2.0"
    ),
    "paper": ModelKind(
        True, batch_size=256, deepest_evaluation=4, analysis=(3, 64, 200), license="apache-2.0"
    ),
    "pretrained": ModelKind(False, batch_size=32, deepest_evaluation=3, analysis=(2, 32, 48), license=None),
}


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
    prompt: dict[str, str] = field(default_factory=dict)
    """In another interface than the default: its rules, its tools and a first observation, for stock tools.

    The tools are JSON text, because saving a config sorts its keys, and that would change the prompt.
    """
    history: list[Training] | None = None
    """From the earliest stage on. It is None in agents from before this was kept."""

    @classmethod
    def read(cls, stored: dict[str, Any] | None) -> "AgentConfig | None":
        if stored is None:
            return None
        check_version(stored, "the agent's config.json")
        known = {spec.name: stored[spec.name] for spec in fields(cls) if spec.name in stored}
        known.setdefault("kind", "small" if stored.get("name_pool") else "pretrained")  # As in format 1.
        config = cls(**known)
        require_one_of(tuple(KINDS), kind=config.kind)
        require_one_of((*FORMATS, "transition"), format=config.format)
        return config

    @classmethod
    def of(cls, model: "PreTrainedModel") -> "AgentConfig | None":
        return cls.read(getattr(model.config, "tree_tasks", None))

    def interface_to_play(self, given: InterfaceInput) -> Interface:
        """The one given, or else its own."""
        interface = load_interface(given, self.interface)
        if self.format != "chat" and interface is not UPDOWN:
            raise InputError(
                f"an agent in the {self.format} format reads only the interface {UPDOWN.name}, not "
                f"{interface.name}; use a chat model, and train it with --format chat."
            )
        return interface

    def trained_in(self, interface: Interface) -> "AgentConfig":
        first = View.of(Episode(TaskFamily(1, self.k).task(0, 0, "train")))
        prompt = {
            "rules": interface.rules(self.k, False, False),
            "tools": json.dumps(interface.tools(self.k)),
            "observation": interface.show(first),
        }
        return replace(self, interface=interface.name, prompt={} if interface is UPDOWN else prompt)

    def departures(self) -> dict[str, Any]:
        """How its training differed from the standard experiment. Results and cards state these."""
        found = {
            "trained_in": self.environment,
            "reward_funcs": self.reward_funcs,
            "imitation": self.imitation,
            "earlier_training": [
                each for each in (self.history or [])[:-1] if each["environment"] or each["reward_funcs"]
            ],
        }
        return {name: value for name, value in found.items() if value}

    def attach(self, model: "PreTrainedModel") -> None:
        filled = {
            name: value for name, value in vars(self).items() if value or name in ("name_pool", "history")
        }
        model.config.tree_tasks = {"format_version": FORMAT_VERSION, **filled}


def kind_of(config: AgentConfig | None) -> ModelKind:
    return KINDS[config.kind if config else "pretrained"]


def warn_of_other_environment(name: str, trained_in: str | None, playing: str | None) -> None:
    if trained_in not in (None, playing):
        warn(f"{name} was trained in the variant {trained_in}, but plays without it; give environment.")
