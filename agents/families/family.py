"""All that follows from the kind of a model. Only `family_of` asks what kind that is. Imports no torch."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class AnalysisSize(NamedTuple):
    depth: int
    probes: int
    episodes: int


@dataclass(frozen=True)
class Family:
    """What a model can do, and its defaults. These are known before it is loaded."""

    name: str
    tiny: bool = False
    """Whether it is one of our own, for which one CPU thread is faster than launching kernels on a GPU."""
    reads_text: bool = True
    """Otherwise it has one token for each word of `updown`, and is built for one k."""
    writes_calls: bool = False
    """Whether it writes freely in a chat. Otherwise it picks among the calls of its turn."""
    stock: bool = True
    """Whether `transformers` runs it without this package."""
    batch_size: int = 32
    deepest_evaluation: int = 3
    analysis: AnalysisSize = AnalysisSize(depth=2, probes=32, episodes=48)
    license: str | None = None


PRETRAINED = Family("pretrained")
"""A language model that reads the compact transcript in its own tokens, or that was not trained here."""
SINGLE_TOKENS = Family("single tokens", reads_text=False)
CHAT = Family("chat", writes_calls=True)
SMALL = Family(
    "small",
    tiny=True,
    reads_text=False,
    batch_size=128,
    deepest_evaluation=5,
    analysis=AnalysisSize(depth=3, probes=64, episodes=200),
    license="apache-2.0",
)
PAPER = replace(SMALL, name="paper", stock=False, batch_size=256, deepest_evaluation=4)


def family_of(kind: str, format: str | None = None, *, single_tokens: bool = False) -> Family:
    """From what a config.json, or the settings of a run, say about a model."""
    if kind != "pretrained":
        return {"small": SMALL, "paper": PAPER}[kind]
    if format == "chat":
        return CHAT
    return SINGLE_TOKENS if single_tokens else PRETRAINED
