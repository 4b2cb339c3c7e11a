"""Which tokens of an observation state which fact, for any interface, template and tokenizer.

A fact's tokens are those that change when the turn is rendered with that fact replaced.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from agents.decoding.decoder import common_length
from agents.rendering.base import Span, Tokens
from tree_tasks.game.moves import STATUSES
from tree_tasks.interfaces.base import View

_OTHER_NAMES = ("Q", "7")
"""A name may begin or end as one of these does, but not as both do."""
_TEMPLATE = ("template", "…")


def labelled(view: View, tokens_of: Callable[[View], Tokens], tokens: Tokens, turn: int) -> list[Span]:
    """The spans of `tokens`, which show the view. The first turn's rules are all before its first fact."""
    facts = [(fact, _changed(tokens, map(tokens_of, others))) for fact, others in _facts(view)]
    owners = [_TEMPLATE] * len(tokens)
    for fact, places in sorted(facts, key=lambda found: -len(found[1])):  # The narrower claim wins.
        owners[places.start : places.stop] = [fact] * len(places)
    spans = [
        Span(kind, turn, text, tuple(token for _, token in run))
        for (kind, text), run in groupby(zip(owners, tokens, strict=True), key=lambda pair: pair[0])
    ]
    if turn == 0 and spans[0].kind == "template":
        spans[:1] = opening_spans(spans[0].tokens)
    return spans


def opening_spans(tokens: Tokens) -> list[Span]:
    return [Span("start", -1, "[start]", tokens[:1]), Span("rules", -1, "[rules]", tokens[1:])]


def _facts(view: View) -> Iterator[tuple[tuple[str, str], list[View]]]:
    """Each fact's kind and text, and views that differ in it alone."""
    if view.query:
        yield ("query", view.query), [view._replace(query=query) for query in _OTHER_NAMES]
    yield ("status", view.status), [view._replace(status=status) for status in STATUSES]
    yield ("name", view.label), [view._replace(name=name, path="") for name in _OTHER_NAMES]
    for place, child in enumerate(view.children):
        listings = [(*view.children[:place], name, *view.children[place + 1 :]) for name in _OTHER_NAMES]
        yield ("entry", child), [view._replace(children=listing) for listing in listings]


def _changed(tokens: Tokens, others: Iterable[Tokens]) -> range:
    start = len(tokens)
    stop = 0
    for other in others:
        if other != tokens:
            alike = common_length(tokens, other)
            start = min(start, alike)
            stop = max(stop, len(tokens) - common_length(tokens[alike:][::-1], other[alike:][::-1]))
    return range(start, max(start, stop))
