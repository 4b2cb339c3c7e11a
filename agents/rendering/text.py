"""The formats in which a pretrained model is trained, in its own tokens: the compact transcript, and a chat.

Each call and each result is encoded alone, so a rendering only ever grows at its end. Encoding the whole
text again could change earlier tokens, and the model would train on what it never wrote.
"""

import json
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Calls, Format, Rendering, Span, Tokens, Turn, common_length, opening_spans
from agents.rendering.encoding import ChatTemplate, TextEncoder, start_of_text
from tree_tasks import UP, Call, InputError, Interface, View
from tree_tasks.game.episode import Rules, Transcript
from tree_tasks.game.moves import OPEN, STATUSES
from tree_tasks.interfaces import UPDOWN
from tree_tasks.text.prompts import (
    Briefing,
    base_preamble,
    call_at,
    conversation,
    move_text,
    opening_messages,
    result_text,
    sample_episode,
    turn_messages,
)

LEAD_CHARACTERS = 64
"""What lies further back than this cannot change how a reply is split into tokens."""
_OTHER_NAMES = ("Q", "7")
"""Names to put in the place of another. That may begin or end as one of these does, but not as both do."""


class TextFormat(Format):
    """A format that can show any text, and so any interface."""

    def render(self, episode: Transcript) -> Rendering:
        """Return the episode's rendering, which grows by a turn with each move."""
        return Rendering(episode, self._turn)

    def _turn(self, episode: Transcript, number: int) -> Turn:
        """Render the episode's turn of that number."""
        view = episode.view(number)
        move = self._move(episode, number - 1) if number else ()
        show = partial(self._seen, episode, number)
        return Turn(move, show(view), self.calls(episode.interface, view), partial(_label, view, show))

    @abstractmethod
    def _move(self, episode: Transcript, step: int) -> Tokens:
        """Return the tokens of the move that was made at that step."""

    @abstractmethod
    def _seen(self, episode: Transcript, number: int, view: View) -> Tokens:
        """Return the tokens that show `view` in the turn of that number. The first begins with the rules."""


class CompactFormat(TextFormat):
    """The compact transcript, such as `open n17 down(2) dead_end n42`.

    With a `briefing`, the rules come first. An agent that was trained here reads none.
    """

    name = "compact"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, briefing: Briefing | None = None) -> None:
        self.tokenizer = tokenizer
        self._briefing = briefing
        self._encoder = TextEncoder(tokenizer)
        self._tokens = lru_cache(1 << 15)(self._encode)
        self._opening = lru_cache(256)(self._encode_opening)

    def calls(self, interface: Interface, view: View) -> Calls:
        """Return the tokens of each call that can be made at that view, as plain text."""
        return tuple(self._tokens(str(call)) for call in interface.calls(view))

    def _move(self, episode: Transcript, step: int) -> Tokens:
        """Return the tokens of the call that was made at that step."""
        return self._tokens(move_text(episode, step))

    def _seen(self, episode: Transcript, number: int, view: View) -> Tokens:
        """Return the tokens that show `view` in the turn of that number. The first has the opening too."""
        if number:
            return self._tokens(result_text(episode, number - 1, view))
        return self._opening(episode.rules) + self._tokens(episode.interface.observation(view))

    def _encode(self, text: str) -> Tokens:
        """Return the tokens of a call or a result, as they are after a word and a space."""
        return tuple(self._encoder.encode_after(OPEN, f" {self._encoder.literal(text)}"))

    def _encode_opening(self, rules: Rules) -> Tokens:
        """Return the start token, followed by the rules if there is a briefing."""
        preamble = "" if self._briefing is None else base_preamble(rules, self._briefing)
        return (*start_of_text(self.tokenizer), *self._encoder.encode(self._encoder.literal(preamble)))


class ChatFormat(TextFormat):
    """A chat of tool calls and their results, in which a reply ends with one of the tokens `ends`.

    A reply is *canonical* if it is, token for token, what the chat template writes for its call.
    """

    name = "chat"
    _opens_reply = True
    """Whether each turn ends with what the template writes to open a reply."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        ends: Collection[int],
        template: ChatTemplate | None = None,
        briefing: Briefing = Briefing(),
    ) -> None:
        """Render a sample chat, and set `matches_server` if turn by turn it gets the same tokens as whole.

        Raise `InputError` if the template rewrites earlier turns, or ends a reply with none of `ends`.
        """
        self.tokenizer = tokenizer
        self.ends = ends
        self._template = template or ChatTemplate(tokenizer)
        self._briefing = briefing
        self._exchange = lru_cache(1 << 14)(self._encode_exchange)
        start = sample_episode(0)
        head = conversation(start, plain=self._template.plain)
        self._head = head, start.rules, self._template.apply(head, start.rules, prompt=self._opens_reply)
        """A chat's beginning, after which each exchange is rendered as if it were the first."""

        episode = sample_episode()
        episode.step(UP)
        self.matches_server = self.render(episode).ids == self._template.encode(self._template.text(episode))
        """Whether a chat of canonical replies has the same tokens here as when it is rendered whole."""

    def calls(self, interface: Interface, view: View) -> Calls:
        """Return the canonical reply for each call that can be made at that view."""
        return tuple(map(self._reply, interface.calls(view)))

    def ended(self, reply: Sequence[int]) -> Tokens:
        """Return the reply, with the token that ends a call added if it was cut off."""
        if reply[-1] in self.ends:
            return tuple(reply)
        return (*reply, self._reply(UPDOWN.call(UP, View(3)))[-1])

    def _reply(self, call: Call | None) -> Tokens:
        """Return the canonical reply that makes this call, with the token that ends it."""
        return self._exchange(json.dumps(call), OPEN)[0]

    def _move(self, episode: Transcript, step: int) -> Tokens:
        """Return the canonical reply for the call that was made at that step."""
        return self._reply(call_at(episode, step))

    def _seen(self, episode: Transcript, number: int, view: View) -> Tokens:
        """Return the tokens that show `view` as a tool's result or, in turn 0, after the rules and tools."""
        if number:
            call = json.dumps(call_at(episode, number - 1))
            return self._exchange(call, result_text(episode, number - 1, view))[1]
        template, rules = self._template, episode.rules
        messages = opening_messages(rules, rules.interface.observation(view), template.plain, self._briefing)
        return tuple(template.encode(template.apply(messages, rules, prompt=self._opens_reply)))

    def _encode_exchange(self, call_as_json: str, result: str | None) -> tuple[Tokens, Tokens]:
        """Return the tokens of a call's canonical reply, and of all that lies between it and the next reply.

        The call comes as JSON, so that the answer can be cached. Without a result, the reply ends the chat.
        Raise `InputError` if the template rewrites earlier turns, or ends the reply with no stop token.
        """
        parts = json.loads(call_as_json)
        call = Call(*parts) if parts else None
        if call and not self._template.plain:
            exchange = turn_messages(0, call, "", result or "")
        else:
            exchange = turn_messages(0, None, str(call or "?"), result or "")
        if result is None:
            exchange.pop()
        head, rules, before = self._head
        whole = self._template.apply(head + exchange, rules, prompt=self._opens_reply)
        if not whole.startswith(before):
            raise InputError("the chat template rewrites earlier turns, so a game cannot grow at its end.")
        ids = tuple(self._template.encode_after(before[-LEAD_CHARACTERS:], whole[len(before) :]))
        for length, token in enumerate(ids, 1):
            if token in self.ends:
                return ids[:length], ids[length:]
        raise InputError("the model does not stop where its chat template ends a turn; use a chat model.")


class PromptedChatFormat(ChatFormat):
    """The chat of a model that was not trained here, cut into turns so that the analysis can label them.

    What opens a reply counts as part of each call, since a template such as Qwen3's writes the last reply
    differently from earlier ones.
    """

    _opens_reply = False

    def calls(self, interface: Interface, view: View) -> Calls:
        """Return each call that can be made at that view, as the template writes it at the end of a chat."""
        return tuple(self._exchange(json.dumps(call), None)[0] for call in interface.calls(view))


def _label(view: View, show: Callable[[View], Tokens], tokens: Tokens, turn: int) -> list[Span]:
    """Cut the `tokens` that `show` gives for the view into a span for each fact, and template between them.

    A fact's tokens are those that change when that fact is replaced, so this works for any interface,
    template and tokenizer. In the first turn, all that comes before the first fact counts as the rules.
    """
    claims = [(fact, _changed_range(tokens, map(show, others))) for fact, others in _facts(view)]
    owners = [("template", "…")] * len(tokens)
    for fact, places in sorted(claims, key=lambda claim: -len(claim[1])):  # The narrower claim wins.
        owners[places.start : places.stop] = [fact] * len(places)
    spans = [
        Span(kind, turn, text, tuple(token for _, token in run))
        for (kind, text), run in groupby(zip(owners, tokens, strict=True), key=lambda pair: pair[0])
    ]
    if turn == 0 and spans[0].kind == "template":
        spans[:1] = opening_spans(spans[0].tokens)
    return spans


def _facts(view: View) -> Iterator[tuple[tuple[str, str], list[View]]]:
    """Yield the kind and text of each fact in the view, with views that differ from it in that fact alone."""
    if view.query:
        yield ("query", view.query), [view._replace(query=query) for query in _OTHER_NAMES]
    yield ("status", view.status), [view._replace(status=status) for status in STATUSES]
    yield ("name", view.label), [view._replace(name=name, path="") for name in _OTHER_NAMES]
    for place, child in enumerate(view.children):
        listings = [(*view.children[:place], name, *view.children[place + 1 :]) for name in _OTHER_NAMES]
        yield ("entry", child), [view._replace(children=listing) for listing in listings]


def _changed_range(tokens: Tokens, others: Iterable[Tokens]) -> range:
    """Return the shortest range of positions outside which `tokens` agrees with each of the others."""
    start, stop = len(tokens), 0
    for other in others:
        if other != tokens:
            head = common_length(tokens, other)
            tail = common_length(tokens[head:][::-1], other[head:][::-1])
            start = min(start, head)
            stop = max(stop, len(tokens) - tail)
    return range(start, max(start, stop))
