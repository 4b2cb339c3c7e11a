"""The analysis of a chat agent: which heads fetch each fact, and in which interfaces."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.analysis import Analysis
from agents.circuits.example import longest_win, replay_record
from agents.circuits.experiments import RANDOM_SETS, mean_probability
from agents.circuits.lab import BLOCK, BaseLab, draw_probes
from agents.circuits.probes import MIN_PROBES, Probe, decisions, half_of
from agents.circuits.roles import ROLES, Pair, Role
from agents.circuits.schema import HISTORY, RANKING, SWAPPING, Evidence, Head, roles_of
from agents.circuits.swapping import ContextCache, SwappedPairs, contrast_of
from agents.circuits.verdict import sameness
from agents.families.loading import LoadedModel
from agents.policies.action_trie import ActionTrie
from agents.reporting.intervals import mean_of_shares
from tree_tasks import UP, Episode, InputError, Interface, Stream, Task, randomized_dfs
from tree_tasks.errors import warn
from tree_tasks.interfaces import FILES, INTERFACES, UPDOWN, VARIED
from tree_tasks.sources.find import FOR_TRAINING, public_hierarchy
from tree_tasks.sources.picking import Cut, subtree, with_words
from tree_tasks.sources.records import split_of_goal
from tree_tasks.storage.files import JsonObject

MOST_MOVES = 10
"""A probe is cut from a game's first moves, since its cost grows with its length."""
TRIES = 20
"""How many pairs are made, at most, for each that is asked for."""
SIZES = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 96, 128, 256, 512, 1024)
"""Of the sets of heads that are tested exactly, until one is complete."""
OTHER_INTERFACES = 3
EXAMPLE_GAMES, EXAMPLE_MOVES = 6, 12


class ChatLab(BaseLab):
    """A chat agent, whose pairs are tested by letting heads read the counterfactual's context.

    `queried` are tasks with queries. By default, they are the benchmark's that no agent trains on.
    """

    purposes = ("selection", "confirmation", "plays", "example")

    def __init__(self, loaded: LoadedModel, queried: Sequence[Task] | None, **keywords: Any) -> None:
        """Set up the lab and the agent's policy. Without `queried`, load the benchmark's held-out queries."""
        super().__init__(loaded, **keywords)
        self.policy = self.evaluated
        self.queried = queried or _benchmark_queries()

    def _renamed(self, task: Task) -> Task:
        """Return the task with words for names, unless its interface needs none or draws its own."""
        return task if self.interface in (UPDOWN, VARIED) else with_words(task)

    def with_listing(self) -> "ChatLab":
        """Return this lab if its interface lists names for a query to choose among, or else one in files."""
        view, show = self.games(1, "example")[0].view(), self.interface.show
        lists_names = show(view) != show(view._replace(children=view.children[::-1]))
        return self if lists_names else self.replacing(interface=FILES)

    def pairs(self, role: str, count: int, purpose: str = "selection") -> SwappedPairs:
        """Return up to `count` pairs of a role, or of `RANKING`. No two come from one game."""
        made = self._query_pairs(purpose) if role == RANKING else self._game_pairs(ROLES[role], purpose)
        return self._first_usable(count, made, role)

    def blinded_pairs(self, count: int) -> list[SwappedPairs]:
        """Return first choices by a query, and then the choices after the fitting entry was a dead end.

        The counterfactual has no history and an unrelated query. The options are the entries.
        """
        return [self._first_usable(count, self._blinded_pairs(failed), RANKING) for failed in (False, True)]

    def _first_usable(self, count: int, pairs: Iterator[Pair], role: str) -> SwappedPairs:
        """Return up to `count` pairs whose calls part at one token, the first among `TRIES * count`.

        It refuses if it finds fewer than both `count` and `MIN_PROBES`.
        """
        contrasts = list(islice(filter(None, map(contrast_of, islice(pairs, TRIES * count))), count))
        if len(contrasts) < min(count, MIN_PROBES):
            raise InputError(
                f"too few decisions can show the role {role}; it needs nodes with k children, of which two "
                f"have {'queries' if role == RANKING else 'calls that part at one token'}."
            )
        return SwappedPairs(self.anatomy, contrasts)

    def _game_pairs(self, role: Role, purpose: str) -> Iterator[Pair]:
        """Yield one pair of a role from the first moves of each game of DFS."""
        for index in range(BLOCK):
            (game,) = self.games(1, purpose, index)
            while not game.outcome and len(game.steps) < MOST_MOVES:
                game.step(randomized_dfs(game))
            probes = decisions(self.format, game)
            if self.family.depth > 1:  # The root is never a dead end, but at depth 1 no other node is new.
                del probes[0]
            for probe in draw_probes([probes], role.situations[-1], game.stream):
                yield role.make_pair(probe, game.stream)

    def _query_pairs(self, purpose: str) -> Iterator[Pair]:
        """Yield first choices at one node, under the queries of two of its children."""
        for tree, (first, second), second_query, _ in self._queried_nodes(purpose):
            probe = self._probe_after(tree)
            yield Pair(probe, probe.with_query(second_query), first, [second])

    def _blinded_pairs(self, failed: bool) -> Iterator[Pair]:
        """Yield pairs of a choice by a query, and the start of the same game under an unrelated query.

        With `failed`, the choice comes after the fitting child was entered and left again.
        """
        for tree, (fitting, _), _, unrelated_query in self._queried_nodes("plays"):
            start = self._probe_after(tree)
            probe = self._probe_after(tree, fitting, UP) if failed else start
            rivals = [child for child in tree.children(0) if child != fitting]
            yield Pair(probe, start.with_query(unrelated_query), fitting, rivals)

    def _probe_after(self, tree: Task, *actions: int) -> Probe:
        """Return the decision that follows these actions in a game on that tree."""
        game = self.new_game(tree)
        for action in actions:
            game.step(action)
        return decisions(self.format, game)[-1]

    def _queried_nodes(self, purpose: str) -> Iterator[tuple[Task, list[int], str, str]]:
        """Yield the nodes that have k children, two of them with queries. Each node serves one purpose.

        With each come, in order: a tree of depth 1 under the first child's query, the two children, the
        second child's query, and a query that fits no child.
        """
        k, stream = self.family.k, Stream("choices", self.seed)
        by_parent: dict[tuple[str, int], dict[int, Task]] = {}
        for task in self.queried:
            parent = task.parents[task.goal]
            if task.count(parent) >= k:
                by_parent.setdefault((task.tree_id, parent), {})[task.goal] = task
        groups = [list(tasks.values()) for tasks in by_parent.values() if len(tasks) > 1]
        groups = stream.sample(groups, len(groups))
        for place in range(self.purposes.index(purpose), len(groups), 3):
            first, second = stream.sample(groups[place], 2)
            parent, goals = first.parents[first.goal], [first.goal, second.goal]
            others = [child for child in first.children(parent) if child not in goals]
            tree, nodes = subtree(first, parent, {parent: [*goals, *stream.sample(others, k - 2)]}, k)
            children = list(map(nodes.index, goals))
            unrelated = groups[place - 1][0]
            yield tree.with_goal(-1, first.query), children, str(second.query), str(unrelated.query)

    def queried_game(self, index: int) -> Episode:
        """Return an example game on a random task with a query, cut down to depth 2."""
        stream = Stream("example", self.seed, index)
        cut = Cut(2, self.family.k).around_goal(stream.choice(self.queried), stream)
        return self.new_game(cut, stream)

    def was_trained_in(self, interface: Interface) -> bool | None:
        """Return whether the agent was trained in the interface, or None if it was not trained here."""
        return self.loaded.config.was_trained_in(interface) if self.loaded.config else None

    def interface_record(self, roles: dict[str, Evidence]) -> JsonObject:
        """Return the interface's name, whether the agent was trained in it, and the evidence from it."""
        return {"name": self.interface.name, "trained": self.was_trained_in(self.interface), "roles": roles}


class ChatAnalysis(Analysis):
    """The analysis by swapping contexts. Heads are chosen in one interface, and tested in three more."""

    thresholds = SWAPPING
    lab: ChatLab

    def _examine_roles(self) -> dict[str, Evidence]:
        """Choose each role's heads in the lab's interface, and return the evidence for them.

        If there are queries, it adds ranking, in an interface that lists names, and keeps its blinded pairs.
        """
        labs = dict.fromkeys(ROLES, self.lab)
        if self.lab.queried:
            labs[RANKING] = self.lab.with_listing()
            # These are made first, so that too few queries are refused before the long stages.
            self._blinded = labs[RANKING].blinded_pairs(self.probes)
        return {role: self.examine(lab, role) for role, lab in labs.items()}

    def examine(self, lab: ChatLab, role: str, chosen: Sequence[Head] | None = None) -> Evidence:
        """Rank the heads for a role in a lab's interface, and test the `chosen` ones there on other games.

        Unless heads were chosen elsewhere, they are the smallest complete set of the best ones here. Without
        a clear gap, the evidence that it returns has the gap alone.
        """
        self.stage(f"Testing the {role} heads in {lab.interface.name}")
        pairs = lab.pairs(role, self.probes, "confirmation")
        evidence = Evidence(gap=pairs.mean_gap(), attributions=[], heads=[], removal=None)
        if not self._has_gap(pairs):
            return evidence
        scores = lab.pairs(role, half_of(self.probes)).attributions()
        evidence["attributions"] = scores.round(decimals=4).tolist()
        ranking = sorted(lab.heads, key=lambda head: -scores[head])
        if chosen is None:
            evidence["faithfulness"] = curve = _curve_until_complete(pairs, ranking)
            chosen = ranking[: curve[-1]["size"]]
        evidence["heads"] = ranking[: len(chosen)]
        if chosen:
            stream = Stream("controls", lab.seed, role)
            controls = (
                layer_matched_random_heads(chosen, lab.anatomy.heads_per_layer, stream)
                for _ in range(RANDOM_SETS)
            )
            by_chance = torch.stack(list(map(pairs.mistakes, controls))).mean(0)
            evidence["removal"] = {
                "share": pairs.share(chosen),
                "intact_mistake": mean_probability(pairs.mistakes(())),
                "mistake": mean_probability(pairs.mistakes(chosen)),
                "random_mistake": mean_probability(by_chance),
                "beyond_random": mean_of_shares((pairs.mistakes(chosen) - by_chance).tolist(), -1),
            }
        return evidence

    def _add_experiments(self, circuit: JsonObject) -> None:
        """Add to `circuit` the heads' tests in other interfaces, and those that tell ranking from history.

        Its `roles` move into the first entry of `interfaces`.
        """
        lab, roles = self.lab, circuit.pop("roles")
        others = [interface for interface in INTERFACES.values() if interface is not lab.interface]
        trained = list(filter(lab.was_trained_in, others))
        untrained = [interface for interface in others if interface not in trained]
        records = []
        for interface in (trained[:1] + untrained)[:OTHER_INTERFACES]:
            there = lab.replacing(interface=interface)
            evidence = {role: self.examine(there, role, roles[role]["heads"]) for role in ROLES}
            records.append(there.interface_record(evidence))

        self.stage("Telling ranking from history")
        groups: dict[str, list[Head]] = {}
        if ranking := roles.get(RANKING, {}).get("heads"):
            controls = layer_matched_random_heads(
                ranking, lab.anatomy.heads_per_layer, Stream("blind", lab.seed)
            )
            groups = {"none": [], RANKING: ranking, "random": controls}
            if roles[HISTORY]["heads"]:
                groups[HISTORY] = roles[HISTORY]["heads"]
        circuit.setdefault("ranking_heads", [])
        stages = lab.loaded.config.history if lab.loaded.config else []
        circuit |= {
            "supervised": any(stage.get("preparation", {}).get("recall_steps") for stage in stages),
            "sameness": sameness(records),
            "probes": self.probes,
            "interfaces": [lab.interface_record(roles), *records],
            "ranked_in": lab.with_listing().interface_record({}),
            "blindings": [{"heads": label, **blinding(self._blinded, groups[label])} for label in groups],
        }

    def example(self, circuit: JsonObject) -> JsonObject:
        """Return a game, with a query if it can have one, and the attention of each role's heads in it."""
        groups = {
            role: evidence["heads"] for role, evidence in roles_of(circuit).items() if evidence["heads"]
        }
        lab = self.lab.with_listing()
        if lab.queried and (lab is self.lab or RANKING in groups):  # Otherwise it may not even play there.
            games = list(map(lab.queried_game, range(EXAMPLE_GAMES)))
        else:
            games = self.lab.games(EXAMPLE_GAMES, "example")
        for game in games:
            game.step_limit = EXAMPLE_MOVES
        probes, contexts = decisions(lab.format, longest_win(lab.policy, games)), ContextCache(lab.anatomy)
        attention = [_peak_attention_by_span(contexts, probe) for probe in probes]
        return replay_record(probes, attention, groups or {"all heads": lab.heads})


def _curve_until_complete(pairs: SwappedPairs, ranking: Sequence[Head]) -> list[JsonObject]:
    """Return the share that growing sets of the best heads carry, up to the first that is complete.

    A set is complete if its share reaches `SWAPPING.completeness`. If none does, the last has all heads.
    """
    curve = []
    for size in (*SIZES, len(ranking)):
        share = pairs.share(ranking[:size])
        curve.append({"size": len(ranking[:size]), "share": share})
        if share["mean"] >= SWAPPING.completeness:
            break
    return curve


def layer_matched_random_heads(heads: Sequence[Head], width: int, stream: Stream) -> list[Head]:
    """Return random heads as a control for `heads`, with as many in each layer of `width` heads.

    It draws one of `heads` itself only where a layer has too few others.
    """
    drawn = []
    for layer in sorted({layer for layer, _ in heads}):
        shuffled = [(layer, head) for head in stream.distinct(width, width)]
        drawn += sorted(shuffled, key=heads.__contains__)[: len(set(shuffled) & set(heads))]
    return drawn


def blinding(blinded_pairs: Sequence[SwappedPairs], heads: Sequence[Head]) -> JsonObject:
    """Return how the agent chooses among entries when these heads read no history and an unrelated query.

    It gives three probabilities: of a right first choice, of naming any entry, and of repeating a failure.
    """
    first, again = (pairs.log_probs(heads) for pairs in blinded_pairs)
    return {
        "first_choice_right": mean_probability(first.softmax(-1)[:, 0]),
        "names_an_entry": mean_probability(first.exp().sum(-1)),
        "repeats_it": mean_probability(again.softmax(-1)[:, 0]),
    }


def _peak_attention_by_span(contexts: ContextCache, probe: Probe) -> Float[Tensor, "layer head span"]:
    """Return the most attention that each span gets from the last result and the start of the reply.

    Attention on the first token is left out.
    """
    lengths = [len(span.tokens) for span in probe.spans]
    now = len(probe.actions)
    last_earlier = max(
        place for place, span in enumerate(probe.spans) if span.turn != now or span.kind == "query"
    )
    ids, cut = tuple(probe.ids + ActionTrie(probe.rendering.calls).stem), sum(lengths[: last_earlier + 1])
    weights = contexts.peak_attention(ids[:cut], ids[cut:])[..., : sum(lengths)]
    weights[..., 0] = 0  # A head that finds nothing rests on the first token.
    return torch.stack([part.amax(-1) for part in weights.split(lengths, -1)], -1)


def _benchmark_queries() -> list[Task]:
    """Return the benchmark's tasks that no agent trains on, or warn and return none if it cannot be had."""
    try:
        tasks = [task for name in FOR_TRAINING for task in public_hierarchy(name)[1]]
    except InputError as error:
        warn(f"ranking is not tested: {error}")
        return []
    return [task for task in tasks if split_of_goal(task) != "train"]
