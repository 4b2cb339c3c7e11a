from tree_tasks.sources.picking import TransferTasks as TransferTasks  # noqa: F401  SHIM
from tree_tasks.sources.picking import with_words as with_words  # noqa: F401  SHIM
