from training.preparing import save_agent as save_agent
from training.preparing import trained_weights as trained_weights
