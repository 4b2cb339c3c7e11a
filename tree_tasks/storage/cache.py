from tree_tasks.storage.files import file_hash  # noqa: F401  SHIM
from tree_tasks.storage.folders import cached  # noqa: F401  SHIM
