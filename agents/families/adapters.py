from agents.families.loading import merge_adapter as merged  # noqa: F401  SHIM
from agents.families.loading import with_adapter as with_adapter  # noqa: F401  SHIM
