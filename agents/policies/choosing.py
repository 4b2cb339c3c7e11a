from agents.policies import local_agent as local_agent
from agents.policies import trained_policy as trained_policy
