from tree_tasks.game.moves import Situation as Situation  # noqa: F401  SHIM
from tree_tasks.game.moves import situations_along as situations_along  # noqa: F401  SHIM
