"""An interface of your own: one tool for all moves, called as move(to="2") or move(to="up").

tree-tasks play --interface examples/move_interface.py:Move
tree-tasks train --config smollm2-search-depth2 --interface examples/move_interface.py:Move
"""

from tree_tasks import UP, Call, Interface, View
from tree_tasks.interfaces import Tool


def places(k: int) -> list[str]:
    """Where a move can go, in the order of the actions."""
    return ["up", *(str(child) for child in range(1, k + 1))]


class Move(Interface):
    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        penalty = "wastes a step" if lenient else "loses the game"
        children = f"up to {k} children" if ragged else f"{k} children or none"
        return (
            f"Find the goal in a hidden tree. You start at the root. Every node has {children}, "
            "and one leaf is the goal. You see only the status and name of your current node: open (it "
            "has children), dead_end (a leaf) or goal.\n"
            f'Each turn, call move(to) once: move("1") to move("{k}") go to that child, and move("up") '
            "goes to the parent.\n"
            f"An illegal move {penalty}: up at the root, to a child at a dead end, or a move you already "
            "made at the same node. So go up only when no child is left to try."
        )

    def tools(self, k: int) -> list[Tool]:
        to = {"type": "string", "enum": places(k), "description": "A child's number, or up."}
        return [self.tool("move", "Move to a child or to the parent of the current node.", to=to)]

    def call(self, action: int, view: View) -> Call:
        return Call("move", {"to": "up" if action == UP else str(action)})
