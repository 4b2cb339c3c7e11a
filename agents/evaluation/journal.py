from agents.evaluation.transcripts import TRANSCRIPTS_FILE as FILE  # noqa: F401  SHIM
from agents.evaluation.transcripts import EPISODE_FILES as FILES  # noqa: F401  SHIM
from agents.evaluation.transcripts import TREES_FILE as TREES_FILE  # noqa: F401  SHIM
from agents.evaluation.transcripts import OF_EPISODE as OF_EPISODE  # noqa: F401  SHIM
from agents.evaluation.transcripts import read_episodes as read_episodes  # noqa: F401  SHIM
from agents.evaluation.transcripts import write_episodes as write_episodes  # noqa: F401  SHIM
