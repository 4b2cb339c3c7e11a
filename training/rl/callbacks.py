from training.rl.checkpoints import Interrupted as Interrupted  # noqa: F401  SHIM
from training.rl.checkpoints import StopIfNotFinite as StopIfNotFinite  # noqa: F401  SHIM
