"""The public way to read a reply, in any interface."""

from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.text.replies import read_reply


def parse_reply(
    reply: str, k: int | Episode, *, cut_off: bool = False, interface: InterfaceInput = None
) -> Move:
    """The move in a model's reply, or a `Move` whose `error` says why there is none.

    `k` is the number of children. Where calls hold names, as in `files`, give the episode in its place.
    """
    if isinstance(k, Episode):
        return read_reply(
            reply, load_interface(interface) if interface else k.interface, k.view(), cut_off=cut_off
        )
    return read_reply(reply, load_interface(interface), View(k), cut_off=cut_off)
