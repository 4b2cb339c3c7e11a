"""What a saved agent says about itself, and all that follows from the kind of model it is."""

from dataclasses import dataclass, field, fields
from typing import Any

from tree_tasks.errors import require_one_of, warn
from tree_tasks.storage.files import FORMAT_VERSION, check_version


@dataclass(frozen=True)
class ModelKind:
    """Code reads one of these fields, and never asks which kind it has."""

    tiny: bool
    """One CPU thread is fastest for it: a GPU would spend longer launching kernels than running them."""
    batch_size: int
    matching_weights: str | None
    """The weights that decide where its heads look, which train at `attention_lr_scale`."""
    fixed_embeddings: bool
    deepest_evaluation: int
    analysis: tuple[int, int, int]
    """The default depth, probes and episodes."""
    analysed_past_training: bool
    """Whether a run ends with an analysis at that depth even if it trained on none so deep."""
    license: str | None


FORMATS = ("compact", "chat")
KINDS = {
    "small": ModelKind(
        tiny=True,
        batch_size=128,
        matching_weights=r"\.h\.0\.|\.h\.\d+\.(ln_1|attn\.attention\.[qk]_proj)",
        fixed_embeddings=True,
        deepest_evaluation=5,
        analysis=(3, 64, 200),
        analysed_past_training=True,
        license="apache-2.0",
    ),
    "paper": ModelKind(
        tiny=True,
        batch_size=256,
        matching_weights=r"\.B$",
        fixed_embeddings=True,
        deepest_evaluation=4,
        analysis=(3, 64, 200),
        analysed_past_training=True,
        license="apache-2.0",
    ),
    "pretrained": ModelKind(
        tiny=False,
        batch_size=32,
        matching_weights=None,
        fixed_embeddings=False,
        deepest_evaluation=3,
        analysis=(2, 32, 48),
        analysed_past_training=False,
        license=None,
    ),
}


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
    def of(cls, model: Any) -> "AgentConfig | None":
        return cls.read(getattr(model.config, "tree_tasks", None))

    def departures(self) -> dict[str, Any]:
        """How its training differed from the standard experiment. Results and cards state these."""
        found = {
            "trained_in": self.environment,
            "reward_funcs": self.reward_funcs,
            "imitation": self.imitation,
        }
        return {name: value for name, value in found.items() if value}

    def attach(self, model: Any) -> None:
        filled = {name: value for name, value in vars(self).items() if value or name == "name_pool"}
        model.config.tree_tasks = {"format_version": FORMAT_VERSION, **filled}


def kind_of(config: AgentConfig | None) -> ModelKind:
    return KINDS[config.kind if config else "pretrained"]


def warn_of_other_environment(name: str, trained_in: str | None, playing: str | None) -> None:
    if trained_in not in (None, playing):
        warn(f"{name} was trained in the variant {trained_in}, but plays without it; give environment.")
