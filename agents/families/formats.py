"""The format that each family reads."""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.families.config import AgentConfig
from agents.rendering.base import TrainedFormat
from agents.rendering.compact import CompactFormat
from agents.rendering.encoding import stop_tokens
from agents.rendering.tool_calls import ChatFormat
from agents.rendering.transitions import TransitionFormat
from agents.rendering.words import WordFormat


def format_of(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, agent: AgentConfig
) -> TrainedFormat:
    if agent.family.writes_calls:
        return ChatFormat(tokenizer, stop_tokens(model, tokenizer))
    if agent.name_pool is None:
        return CompactFormat(tokenizer)
    return (WordFormat if agent.family.stock else TransitionFormat)(tokenizer, agent.k, agent.name_pool)
