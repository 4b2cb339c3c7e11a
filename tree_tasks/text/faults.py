from tree_tasks.text.replies import FailureCause as Cause  # noqa: F401  SHIM
from tree_tasks.text.replies import BROKEN_FINISH as BROKEN_FINISH  # noqa: F401  SHIM
from tree_tasks.text.replies import failure_cause as cause_of  # noqa: F401  SHIM
from tree_tasks.text.replies import move_after_failure as move_after  # noqa: F401  SHIM
from tree_tasks.text.replies import excuse_default_limit as unless_our_limit  # noqa: F401  SHIM
