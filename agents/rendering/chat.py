from agents.rendering.prompts import ChatPrompt as Chat  # noqa: F401  SHIM
from agents.rendering.prompts import ScoredChatPrompt as ScoredChat  # noqa: F401  SHIM
