from tree_tasks.sources.picking import Kept as Kept  # noqa: F401  SHIM
from tree_tasks.sources.picking import Cut as Cut  # noqa: F401  SHIM
from tree_tasks.sources.picking import subtree as subtree  # noqa: F401  SHIM
from tree_tasks.sources.picking import sampled as sampled  # noqa: F401  SHIM
from tree_tasks.sources.picking import Cutter as Cutter  # noqa: F401  SHIM
