from tree_tasks.text.replies import Cause as Cause  # noqa: F401  SHIM
from tree_tasks.text.replies import BROKEN_FINISH as BROKEN_FINISH  # noqa: F401  SHIM
from tree_tasks.text.replies import cause_of as cause_of  # noqa: F401  SHIM
from tree_tasks.text.replies import move_after as move_after  # noqa: F401  SHIM
from tree_tasks.text.replies import unless_our_limit as unless_our_limit  # noqa: F401  SHIM
