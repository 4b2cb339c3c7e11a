from tree_tasks.interfaces.loading import check_interface as check_interface  # noqa: F401  SHIM
from tree_tasks.interfaces.loading import require_counts as require_counts  # noqa: F401  SHIM
