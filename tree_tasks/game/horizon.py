from tree_tasks.game.searchers import Lifetime as Lifetime  # noqa: F401  SHIM
from tree_tasks.game.searchers import Horizon as Horizon  # noqa: F401  SHIM
from tree_tasks.game.searchers import lifetime as lifetime  # noqa: F401  SHIM
from tree_tasks.game.searchers import survival as survival  # noqa: F401  SHIM
from tree_tasks.game.searchers import horizon_text as horizon_text  # noqa: F401  SHIM
