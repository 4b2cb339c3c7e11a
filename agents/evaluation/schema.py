from agents.evaluation.results import RESULTS_FILE as RESULTS_FILE  # noqa: F401  SHIM
from agents.evaluation.results import Results as Results  # noqa: F401  SHIM
from agents.evaluation.results import Row as Row  # noqa: F401  SHIM
from agents.evaluation.results import read_results as read_results  # noqa: F401  SHIM
from agents.evaluation.results import cell_of as cell_of  # noqa: F401  SHIM
