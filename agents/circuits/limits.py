"""The sizes that an analysis takes. Checking them needs no torch."""

from tree_tasks.errors import require_at_least, require_at_most

MAX_GAMES = 100_000


def check_sizes(
    depth: int | None, probes: int | None = None, episodes: int | None = None, top_heads: int = 1
) -> None:
    require_at_least(4, probes=probes, episodes=episodes)
    require_at_least(1, top_heads=top_heads, depth=depth)
    require_at_most(4, depth=depth)
    require_at_most(MAX_GAMES, probes=probes, episodes=episodes)
