from tree_tasks.interfaces.base import UpDown as UpDown  # noqa: F401  SHIM
from tree_tasks.interfaces.base import UPDOWN as UPDOWN  # noqa: F401  SHIM
from tree_tasks.interfaces.base import require_updown as require_updown  # noqa: F401  SHIM
