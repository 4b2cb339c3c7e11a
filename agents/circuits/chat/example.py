"""One game to step through, with the attention of each role's heads."""

from collections.abc import Mapping, Sequence

import torch

from agents.circuits.anatomy import Head
from agents.circuits.chat.contrasts import Contrasts
from agents.circuits.chat.reading import Reader
from agents.circuits.probes import Probe, decisions
from agents.circuits.report import replayed
from agents.policies.action_trie import ActionTrie
from agents.rollouts import Agent, rollout
from tree_tasks.game.episode import Episode
from tree_tasks.game.streams import Stream
from tree_tasks.sources.cuts import Cut, Cutter
from tree_tasks.storage.files import JsonObject

GAMES, MOST_MOVES = 6, 12


def example_game(
    reader: Reader, player: Agent, contrasts: Contrasts, roles: Mapping[str, Sequence[Head]]
) -> JsonObject:
    """The longest that it wins among a few. They have a query, if there are any."""
    games = [_game(contrasts, index) for index in range(GAMES)]
    for game in games:
        game.step_limit = MOST_MOVES
    episode = max(rollout(player, games), key=lambda game: (game.reward, len(game.steps)))
    probes = decisions(contrasts.format, episode)
    groups = {role: heads for role, heads in roles.items() if heads} or {"all heads": reader.anatomy.heads}
    attention: dict[str, list[list[float]]] = {name: [] for name in groups}
    for probe in probes:
        by_span = _by_span(reader, probe)
        for name, heads in groups.items():
            weights = torch.stack([by_span[head] for head in heads]).mean(0)
            attention[name].append(weights.double().round(decimals=3).tolist())
    return replayed(episode, probes[-1]) | {"heads": list(groups), "attention": attention, "chances": []}


def _game(contrasts: Contrasts, index: int) -> Episode:
    if not contrasts.sought:
        return contrasts.game("example", index)
    stream = Stream("example", contrasts.seed, index)
    task = contrasts.sought[stream.below(len(contrasts.sought))]
    cut = Cutter(Cut(2, contrasts.family.k)).around_goal(task, stream)
    return contrasts.environment(cut, stream).default_to(contrasts.interface)


def _by_span(reader: Reader, probe: Probe) -> torch.Tensor:
    """The most attention that each earlier span gets from the last result and the start of the reply."""
    spans = probe.spans
    lengths = [len(span.tokens) for span in spans]
    is_own = [span.turn == len(probe.actions) and span.kind != "query" for span in spans]
    start = max(place for place, own in enumerate(is_own) if not own) + 1
    ids = tuple(probe.ids + ActionTrie(probe.rendering.calls).stem)
    cut = sum(lengths[:start])
    weights = reader.attention(ids[:cut], ids[cut:])[..., : sum(lengths)]
    weights[..., 0] = 0  # A head that finds nothing rests on the first token.
    return torch.stack([part.amax(-1) for part in weights.split(lengths, -1)], -1)
