"""Files of formats 1 and 2, as they would be written today. No other code knows an older format.

Each function takes what was read from a file, and leaves the file as it is. tests/released holds a sample
of everything that a release has stored.
"""

from tree_tasks.storage.migrations.evaluations import episode, episode_numbers, interfaces, results, settings
from tree_tasks.storage.migrations.runs import agent_config, checkpoint_state, run_record

__all__ = [
    "agent_config",
    "checkpoint_state",
    "episode",
    "episode_numbers",
    "interfaces",
    "results",
    "run_record",
    "settings",
]
