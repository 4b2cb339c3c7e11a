"""Probes, which are transcripts cut off at a decision, and the ways to change one fact in them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from agents.policies.action_trie import ActionTrie
from agents.rendering.base import Format, Rendering, Span
from tree_tasks import FORGET, UP, Episode, InputError, Interface, Move, Observation, Stream, View
from tree_tasks.errors import require_one_of
from tree_tasks.game.episode import Rules
from tree_tasks.game.mistakes import situations_along
from tree_tasks.game.moves import Situation, Step
from tree_tasks.game.tasks import NAME_POOL

DEAD_END, NEW, PARTLY_TRIED, EXHAUSTED = Situation
SITUATIONS = tuple(map(str, Situation))
FINISHED = "finished"
"""Stands in the place of the situation wherever the player forgot a turn, and made no move."""
MIN_PROBES = 4
"""The fewest from which an interval is made."""
TOO_FEW = "the episodes hold too few decisions to analyse; raise probes or depth."


@dataclass(frozen=True, repr=False)
class Probe:
    """A `Transcript` of the turns that are shown at a decision.

    A counterfactual has other views or actions, and is rendered anew.
    """

    format: Format
    episode: Episode
    views: tuple[View, ...]
    nodes: tuple[int, ...]
    actions: tuple[int, ...]
    """One fewer than views: the next is the decision."""
    situation: str

    @property
    def rules(self) -> Rules:
        """The rules of the episode that it was cut from."""
        return self.episode.rules

    @property
    def interface(self) -> Interface:
        return self.episode.interface

    @property
    def node_names(self) -> Sequence[str]:
        return self.episode.node_names

    @cached_property
    def steps(self) -> list[Step]:
        """Its moves, each with the node of the next shown turn."""
        return [Step(Move(action), self.nodes[turn + 1], None) for turn, action in enumerate(self.actions)]

    @cached_property
    def observations(self) -> list[Observation]:
        """The status and the name that each turn showed."""
        return [Observation(view.status, view.label) for view in self.views]

    def view(self, turn: int = -1) -> View:
        """Return what the agent is shown in that turn."""
        return self.views[turn]

    @cached_property
    def rendering(self) -> Rendering:
        """Its turns as tokens, in the model's format."""
        return self.format.render(self)

    @cached_property
    def spans(self) -> list[Span]:
        """Its tokens, cut into labelled runs."""
        return self.rendering.spans

    @property
    def ids(self) -> list[int]:
        """Its tokens."""
        return self.rendering.ids

    @property
    def tried(self) -> list[int]:
        """The actions that were already taken at the current node."""
        return [self.actions[turn] for turn in self.move_turns(here=True)]

    def __repr__(self) -> str:
        """Show its text, without the start, the rules and the template."""
        words = (span.text for span in self.spans if span.kind not in ("start", "rules", "template"))
        return f"Probe({' '.join(words)})"

    def move_turns(self, *, here: bool) -> list[int]:
        """Return the turns of the moves out of the current node, or else of the moves down from any other."""
        turns = [turn for turn, node in enumerate(self.nodes[:-1]) if (node == self.nodes[-1]) == here]
        return [turn for turn in turns if here or self.actions[turn] != UP]

    def labelled(self, label: str) -> list[int]:
        """Return the indices of the spans with that label, such as `earlier_moves`. Refuse an unknown one."""
        now = len(self.actions)
        same_status = [turn for turn, view in enumerate(self.views) if view.status == self.view().status]
        kinds_and_turns = {
            "earlier_moves": ("move", self.move_turns(here=True)),
            "other_moves": ("move", self.move_turns(here=False)),
            "current_status": ("status", [now]),
            "same_status": ("status", same_status),
            "current_name": ("name", [now]),
            "same_name": ("name", [*self.move_turns(here=True), now]),
            "first_token": ("start", [-1]),
            "rules": ("rules", [-1]),
        }
        require_one_of(tuple(kinds_and_turns), label=label)
        return [index for index, span in enumerate(self.spans) if span.holds(*kinds_and_turns[label])]

    def with_status_flipped(self) -> "Probe":
        """Return a copy in which the current node is a dead end if it was a new inner node, and the reverse.

        A dead end that becomes an inner node gets children with newly drawn names.
        """
        task, view = self.episode.task, self.view()
        fresh = type(self.episode)(task)
        if self.situation is NEW:
            status = fresh.observe(next(leaf for leaf in task.leaves if leaf != task.goal)).status
            view = view._replace(status=status, children=(), siblings=view.siblings or view.children)
        else:
            paths = ActionTrie(self.rendering.calls).paths
            view = with_new_children(
                view._replace(status=fresh.observe(0).status),
                lambda listing: ActionTrie(self.format.calls(self.interface, listing)).paths == paths,
                task.names,
            )
        situation = DEAD_END if self.situation is NEW else NEW
        return replace(self, views=(*self.views[:-1], view), situation=situation)

    def with_action(self, turn: int, action: int) -> "Probe":
        """Return the probe with an earlier move down taking another child.

        All that followed stays. Where children were listed, the place takes the name of the new entry.
        """
        actions, views = list(self.actions), list(self.views)
        actions[turn] = action
        if any(span.kind == "entry" for span in self.spans):
            level = len(views[turn].ancestors) + 1
            for later in range(turn + 1, len(views)):
                path = [*views[later].ancestors, views[later].name]
                if len(path) <= level:
                    break
                path[level] = views[turn].children[action - 1]
                views[later] = views[later]._replace(ancestors=tuple(path[:-1]), name=path[-1])
        return replace(self, actions=tuple(actions), views=tuple(views))

    def with_query(self, query: str) -> "Probe":
        """Return the probe with another query in its first turn."""
        return replace(self, views=(self.views[0]._replace(query=query), *self.views[1:]))


def half_of(probes: int) -> int:
    """Return half of a number of probes, but no fewer than an interval needs."""
    return max(probes // 2, MIN_PROBES)


def decisions(format: Format, episode: Episode) -> list[Probe]:
    """Return a probe for every decision of a strict episode, with the coming one if it has not ended."""
    nodes = (0, *(step.node for step in episode.steps))
    actions = [step.move.action or UP for step in episode.steps]
    views = list(map(episode.view, range(len(nodes))))
    held_turns, probes = episode.memory.held_along(episode.steps), []
    for now, situation in enumerate(situations_along(episode.task, episode.steps)):
        shown = [*next(held_turns), now]
        probes.append(
            Probe(
                format,
                episode,
                tuple(views[turn] for turn in shown),
                tuple(nodes[turn] for turn in shown),
                tuple(actions[turn] for turn in shown[:-1]),
                FINISHED if actions[now : now + 1] == [FORGET] else situation,
            )
        )
    return probes[:-1] if episode.outcome else probes


def random_listings(view: View, taken: Collection[str] = ()) -> Iterator[View]:
    """Yield the view without end, each time with newly drawn names for its children that are not `taken`."""
    stream, used = Stream("listing", view.name), set(taken)
    while True:
        names = tuple(f"n{number}" for number in stream.distinct(view.k, max(NAME_POOL, view.k * len(used))))
        if used.isdisjoint(names):
            yield view._replace(children=names)


def with_new_children(view: View, fits: Callable[[View], bool], taken: Collection[str]) -> View:
    """Return the view with the first newly drawn names for its children that `fits` accepts.

    The names avoid those that are `taken`. It raises `InputError` if none of 2,000 draws fits.
    """
    if listing := next(filter(fits, islice(random_listings(view, taken), 2000)), None):
        return listing
    raise InputError(
        f"this tokenizer seldom spells {view.k} children so that they part at one token; lower k."
    )
