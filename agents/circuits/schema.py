"""What an analysis stores in circuit.json. docs/circuits.md explains each measure."""

from typing import TypedDict

from agents.circuits.anatomy import Head
from agents.reporting.intervals import Estimate


class Play(TypedDict):
    episodes: int
    success: Estimate
    outcomes: dict[str, int]


class Patch(TypedDict):
    """`nats` and `share` are those of the weaker direction. Shares need a gap that is clearly there."""

    heads: list[Head]
    nats: Estimate
    share: Estimate | None
    noising: Estimate | None
    denoising: Estimate | None


class CurvePoint(TypedDict):
    size: int
    share: Estimate | None
    random: float
    random_range: list[float]


class Evidence(TypedDict, total=False):
    """For one role. The later fields are filled in as the analysis goes on."""

    heads: list[Head]
    candidates: list[Head]
    relays: list[Head]
    gap: Estimate
    patches: list[Patch]
    group_patch: Patch | None
    relay_patch: Patch | None
    backup: Patch | None
    faithfulness: list[CurvePoint] | None
    pairs: int
    elsewhere: Estimate | None
    shortfall: str | None
    established: bool
    direct_writers: dict[str, Estimate]
    error_beyond_control: Estimate | None
    stable_heads: list[Head]


class Helper(TypedDict):
    heads: list[Head]
    job: str
    share: Estimate


class Ablation(TypedDict):
    kind: str
    label: str
    heads: tuple[Head, ...]
    play: Play | None
    errors: dict[str, Estimate]
