from training.preparing import add_to_history as add_stage  # noqa: F401  SHIM
from training.preparing import history_of as history_of
