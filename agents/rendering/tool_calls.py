"""The chat format of a trained agent: its own replies, as sampled, with each tool result appended.

Rendering the chat again could change earlier tokens, and the model would train on what it never wrote.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from itertools import count

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Calls, Tokens, TrainedFormat, Turn
from agents.rendering.chat import Chat
from agents.rendering.chat_template import ChatTemplate
from agents.rendering.lengths import tour_length, widest_views
from agents.rendering.spans import labelled
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import OPEN, UP
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces import UPDOWN, Call, Interface, View
from tree_tasks.text.messages import Message, call_at, result_text, turn_messages
from tree_tasks.text.prompts import conversation, instructions, sample_episode

LEAD_CHARACTERS = 64
"""What lies further back than this cannot change how a reply is split into tokens."""


class ChatFormat(TrainedFormat):
    """A reply is canonical if it is, token for token, what the template writes for its call."""

    name = "chat"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ends: Collection[int]) -> None:
        self.tokenizer, self.ends = tokenizer, ends
        self.template = ChatTemplate(tokenizer, plain=False)
        self._exchange = lru_cache(maxsize=1 << 14)(self._split_exchange)
        start = sample_episode(0)
        self._head = conversation(start, plain=False), start.rules, self.template.text(start)
        """A chat's beginning, after which each exchange is rendered as if it were the first."""

        episode = sample_episode()
        episode.step(UP)
        self.matches_server = self.render(episode).ids == Chat(self.template).prompt(episode)
        """Whether a chat of canonical replies, rendered whole, gives our tokens."""

    def turns(self, episode: Transcript) -> Iterator[Turn]:
        interface = episode.interface
        for number in count():
            view = episode.view(number)
            seen = partial(self._seen, episode, number)
            move = self.reply(call_at(episode, number - 1)) if number else ()
            yield Turn(move, seen(view), self.calls(interface, view), partial(labelled, view, seen))

    def calls(self, interface: Interface, view: View) -> Calls:
        return tuple(self.reply(call) for call in interface.calls(view))

    def opening(self, rules: Rules, view: View) -> Tokens:
        """The rules, the tools and the first observation."""
        chat = [
            Message(role="system", content=instructions(rules)),
            Message(role="user", content=rules.interface.observation(view)),
        ]
        return tuple(self.template.encoder.encode(self.template.apply(chat, rules)))

    def reply(self, call: Call | None) -> Tokens:
        """The canonical reply that makes this call, with the token that ends it."""
        return self._exchange(json.dumps(call), OPEN)[0]

    def result(self, call: Call | None, text: str) -> Tokens:
        """All that lies between a reply and the next."""
        return self._exchange(json.dumps(call), text)[1]

    def ended(self, reply: Sequence[int]) -> Tokens:
        """The reply, with the token that ends a call if it was cut off."""
        ending = () if reply[-1] in self.ends else self.reply(UPDOWN.call(UP, View(3)))[-1:]
        return (*reply, *ending)

    def longest_episode(self, episode: Episode, pool: int | None) -> int:
        """If every reply is canonical."""
        interface = episode.interface
        views = widest_views(episode, pool, list)
        call = max(
            (call for view in views for call in interface.calls(view)), key=lambda call: len(str(call))
        )
        text = max(map(interface.show, views), key=len)
        turn = len(self.reply(call)) + len(self.result(call, text))
        return len(self.opening(episode.rules, views[0]._replace(query=episode.view(0).query))) + tour_length(
            episode.task, [turn] * len(views)
        )

    def _seen(self, episode: Transcript, number: int, view: View) -> Tokens:
        if number == 0:
            return self.opening(episode.rules, view)
        return self.result(call_at(episode, number - 1), result_text(episode, number - 1, view))

    def _split_exchange(self, call_as_json: str, result: str) -> tuple[Tokens, Tokens]:
        call = Call(*parts) if (parts := json.loads(call_as_json)) else None
        head, rules, before = self._head
        whole = self.template.apply([*head, *turn_messages(0, call, "" if call else "?", result)], rules)
        if not whole.startswith(before):
            raise InputError("the chat template rewrites earlier turns, so a game cannot grow at its end.")
        ids = self.template.encoder.after(before[-LEAD_CHARACTERS:], whole[len(before) :])
        end = next((index + 1 for index, token in enumerate(ids) if token in self.ends), None)
        if end is None:
            raise InputError("the model does not stop where its chat template ends a turn; use a chat model.")
        return tuple(ids[:end]), tuple(ids[end:])
