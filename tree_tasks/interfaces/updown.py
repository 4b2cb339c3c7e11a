"""The default interface: `open n17`, and the tools `down(child)` and `up()`."""

from tree_tasks.errors import InputError
from tree_tasks.game.moves import UP
from tree_tasks.interfaces.base import Call, Interface, Tool, View


class UpDown(Interface):
    name = "updown"

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        penalty = "wastes a step" if lenient else "loses the game"
        children = f"up to {k} children" if ragged else f"{k} children or none"
        inner = "its number of children follows" if ragged else "it has children"
        return (
            f"Find the goal in a hidden tree. You start at the root. Every node has {children}, "
            "and one leaf is the goal. You see only the status and name of your current node: "
            f"open ({inner}), dead_end (a leaf) or goal.\n"
            f"Each turn, call exactly one tool: down(child) moves to that child, from down(1) to "
            f"down({k}), and up() moves to the parent.\n"
            f"An illegal move {penalty}: up at the root, down at a dead end, or a move you already "
            "made at the same node. So go up only when no child is left to try."
        )

    def tools(self, k: int) -> list[Tool]:
        child = {"type": "integer", "description": f"Which child, from 1 to {k}."}
        return [
            self.tool("down", "Move to a child of the current node.", child=child),
            self.tool("up", "Move to the parent of the current node."),
        ]

    def action(self, call: Call, view: View) -> int | None:
        return call.arguments.get("child") or None

    def call(self, action: int, view: View) -> Call:
        return Call("up", {}) if action == UP else Call("down", {"child": action})


UPDOWN = UpDown()


def require_updown(interface: Interface) -> None:
    if interface is not UPDOWN:
        raise InputError(
            f"an agent with one token a word reads only the interface {UPDOWN.name}, not {interface.name}; "
            "use a model that reads text."
        )
