from agents.families.config import CHAT as CHAT  # noqa: F401  SHIM
from agents.families.config import Family as Family  # noqa: F401  SHIM
from agents.families.config import PAPER as PAPER  # noqa: F401  SHIM
from agents.families.config import SMALL as SMALL  # noqa: F401  SHIM
from agents.families.config import PRETRAINED as PRETRAINED  # noqa: F401  SHIM
