from agents.trajectory import Batch as Batch  # noqa: F401  SHIM
from agents.trajectory import Choice as Choice  # noqa: F401  SHIM
from agents.trajectory import Trajectory as Trajectory  # noqa: F401  SHIM
