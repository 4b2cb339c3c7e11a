from tree_tasks.sources.find import PUBLIC as PUBLIC  # noqa: F401  SHIM
from tree_tasks.sources.find import public_hierarchy as public_hierarchy  # noqa: F401  SHIM
