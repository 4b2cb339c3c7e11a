"""Tree-search tasks as text: trees, rules, reference searchers and task files. Imports no torch."""

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import FORGET, UP, Move, Observation, Outcome
from tree_tasks.game.searchers import dfs_actions, random_walk, randomized_dfs, ranked_dfs
from tree_tasks.game.tasks import Stream, Task, TaskFamily
from tree_tasks.integrations.gymnasium_env import TreeSearchEnv
from tree_tasks.integrations.trl_environment import TreeToolEnvironment, rule_penalty
from tree_tasks.interfaces import Call, Interface, View
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.sources.task_files import read_tasks, write_tasks
from tree_tasks.text.prompts import chat_messages, compact_transcript, parse_reply, rules_text, tool_schemas

__all__ = [
    "FORGET",
    "UP",
    "Call",
    "Episode",
    "InputError",
    "Interface",
    "Move",
    "Observation",
    "Outcome",
    "Stream",
    "Task",
    "TaskFamily",
    "TreeSearchEnv",
    "TreeToolEnvironment",
    "View",
    "chat_messages",
    "compact_transcript",
    "dfs_actions",
    "parse_reply",
    "random_walk",
    "randomized_dfs",
    "ranked_dfs",
    "read_tasks",
    "rule_penalty",
    "rules_text",
    "task_from_record",
    "task_record",
    "tool_schemas",
    "write_tasks",
]
