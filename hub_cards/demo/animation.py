"""One game as an animated SVG, for places that run no script."""

from pathlib import Path

from agents.reporting.pages import write_page
from tree_tasks.game.episode import Episode
from tree_tasks.text.messages import move_text

WIDTH, MARGIN, LEVEL = 720, 20, 62


def write_animation(path: Path, game: Episode) -> None:
    """The tree must be perfect."""
    task = game.task
    nodes = [0, *(step.node for step in game.steps)]
    places = [
        (round(MARGIN + WIDTH * (index + 0.5) / task.k**depth, 1), MARGIN + 6 + LEVEL * depth)
        for depth in range(task.depth + 1)
        for index in range(task.k**depth)
    ]
    moves = ["", *(move_text(game, turn) for turn in range(len(game.steps)))]
    frames = range(len(nodes))
    write_page(
        path,
        Path(__file__).with_name("search.svg"),
        places=places,
        parents=task.parents,
        goal=task.goal,
        path=nodes,
        turns=[f"{move} {seen}".strip() for move, seen in zip(moves, game.observations, strict=True)],
        height=places[-1][1],
        radius=min(9, round(WIDTH / task.k**task.depth / 3, 1)),
        since=lambda node: [frame >= nodes.index(node) for frame in frames],
        only=lambda shown: [frame == shown for frame in frames],
    )
