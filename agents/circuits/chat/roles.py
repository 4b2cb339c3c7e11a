"""One role in one interface: which heads fetch its fact, and what the agent does without them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from agents.circuits.ablations import bounded
from agents.circuits.anatomy import Head
from agents.circuits.chat.contrasts import RANKING, Blinded, Contrasts
from agents.circuits.chat.reading import Contrast, LogChances, Reader
from agents.circuits.chat.schema import Blinding, CurvePoint, Finding, Removal
from agents.circuits.chat.verdict import RULE
from agents.circuits.roles import FAILURE, HISTORY
from agents.reporting.intervals import mean, ratio
from tree_tasks.game.streams import Stream

SIZES = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 96, 128, 256, 512, 1024)
"""Of the sets that are tested exactly, until one is complete."""
RANDOM_SETS = 3


class Role(NamedTuple):
    fact: str
    metric: Callable[[LogChances], Tensor]
    """Log-odds that are high if the decision follows the real context."""
    mistake: Callable[[LogChances], Tensor]
    mistake_text: str


def _first_over_second(log_chances: LogChances) -> Tensor:
    return log_chances[:, 0] - log_chances[:, 1]


def _second(log_chances: LogChances) -> Tensor:
    return log_chances[:, 1].exp()


def _not_first(log_chances: LogChances) -> Tensor:
    return -log_chances[:, 0].expm1()


ROLES = {
    HISTORY: Role("which child was tried", _first_over_second, _second, "repeating that move"),
    FAILURE: Role(
        "whether the node is a dead end",
        lambda log_chances: log_chances[:, 0] - _not_first(log_chances).clamp(min=1e-15).log(),
        _not_first,
        "not going up at a dead end",
    ),
    RANKING: Role("the query", _first_over_second, _second, "entering what the other query describes"),
}


class Trial:
    """Contrasts that have no part in ranking the heads."""

    def __init__(self, reader: Reader, role: str, contrasts: Sequence[Contrast]) -> None:
        self._reader, self._role, self._contrasts = reader, ROLES[role], contrasts
        self._known: dict[frozenset[Head], LogChances] = {}
        self.gap = self.moved(reader.anatomy.heads)

    def moved(self, heads: Sequence[Head]) -> Tensor:
        """How far each decision moves, in nats, when these heads read the counterfactual."""
        return self._role.metric(self._chances(())) - self._role.metric(self._chances(heads))

    def curve(self, ranking: Sequence[Head]) -> list[CurvePoint]:
        curve: list[CurvePoint] = []
        for size in [*(size for size in SIZES if size < len(ranking)), len(ranking)]:
            curve.append({"size": size, "share": ratio(self.moved(ranking[:size]), self.gap)})
            if curve[-1]["share"]["mean"] >= RULE.complete:
                break
        return curve

    def removal(self, heads: Sequence[Head], stream: Stream) -> Removal:
        def mistakes(group: Sequence[Head]) -> Tensor:
            return self._role.mistake(self._chances(group))

        controls = [like(heads, self._reader.anatomy.heads_per_layer, stream) for _ in range(RANDOM_SETS)]
        by_chance = torch.stack(list(map(mistakes, controls))).mean(0)
        return {
            "share": ratio(self.moved(heads), self.gap),
            "intact_mistake": bounded(mistakes(())),
            "mistake": bounded(mistakes(heads)),
            "random_mistake": bounded(by_chance),
            "beyond_random": mean(mistakes(heads) - by_chance),
        }

    def _chances(self, heads: Sequence[Head]) -> LogChances:
        if (key := frozenset(heads)) not in self._known:
            self._known[key] = self._reader.log_chances(self._contrasts, self._reader.anatomy.mask(heads))
        return self._known[key]


def like(heads: Sequence[Head], width: int, stream: Stream) -> list[Head]:
    """As many random heads in each layer. They are other heads, as far as the layer has any."""
    drawn = []
    for layer in sorted({layer for layer, _ in heads}):
        shuffled = [(layer, head) for head in stream.distinct(width, width)]
        drawn += sorted(shuffled, key=heads.__contains__)[: sum(each in heads for each in shuffled)]
    return drawn


def examine(
    reader: Reader, contrasts: Contrasts, role: str, size: int, chosen: Sequence[Head] | None = None
) -> Finding:
    """Without heads that were `chosen` elsewhere, it finds the smallest complete set here and tests that."""
    reader.forget()
    trial = Trial(reader, role, contrasts.of(role, size, "confirmation"))
    found = Finding(gap=mean(trial.gap), attributions=[], curve=[], heads=[], removal=None)
    if found["gap"]["low"] < RULE.gap:
        return found
    picking = contrasts.of(role, max(size // 2, 4), "selection")
    scores = reader.attributions(picking, ROLES[role].metric)
    found["attributions"] = (scores.double() / scores.sum().abs()).round(decimals=4).tolist()
    ranking = sorted(reader.anatomy.heads, key=lambda head: -scores[head])
    if chosen is None:
        found["curve"] = trial.curve(ranking)
        chosen = ranking[: found["curve"][-1]["size"]]
    found["heads"] = ranking[: len(chosen)]
    found["removal"] = trial.removal(chosen, Stream("controls", contrasts.seed, role)) if chosen else None
    return found


def blinding(reader: Reader, decisions: Sequence[Blinded], label: str, heads: Sequence[Head]) -> Blinding:
    gates = reader.anatomy.mask(heads)
    first, again = (reader.log_chances(each, gates) for each in zip(*decisions, strict=True))
    return {
        "heads": label,
        "first_choice_right": bounded(first.softmax(-1)[:, 0]),
        "names_an_entry": bounded(first.exp().sum(-1)),
        "repeats_it": bounded(again.softmax(-1)[:, 0]),
    }
