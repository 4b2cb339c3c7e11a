from tree_tasks.game.episode import Environment as Environment  # noqa: F401  SHIM
from tree_tasks.game.episode import ENVIRONMENT_HELP as ENVIRONMENT_HELP  # noqa: F401  SHIM
from tree_tasks.game.episode import load_environment as load_environment  # noqa: F401  SHIM
from tree_tasks.game.episode import variant_name as variant_name  # noqa: F401  SHIM
