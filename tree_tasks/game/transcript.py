from tree_tasks.game.episode import Transcript as Transcript  # noqa: F401  SHIM
from tree_tasks.game.episode import Playable as Playable  # noqa: F401  SHIM
