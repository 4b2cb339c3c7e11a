"""Whatever picks actions, and its evaluation. `agents.circuits` holds the analysis of heads."""

from agents.evaluation.run import evaluate
from agents.evaluation.transcripts import read_episodes
from agents.loading import load_agent
from agents.options import AgentOptions
from agents.rollouts import Agent, rollout

__all__ = ["Agent", "AgentOptions", "evaluate", "load_agent", "read_episodes", "rollout"]
