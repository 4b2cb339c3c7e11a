"""The columns of what is published as a dataset."""

from datasets import Json, List, Value

from agents.evaluation.journal import OF_EPISODE

TASK_FEATURES = {
    "format_version": Value("int32"),
    "names": List(Value("string")),
    "parents": List(Value("int32")),
    "goal": Value("string"),
    "goal_prior": List(Value("float64")),
    "k": Value("int32"),
    "depth": Value("int32"),
    "shape": Value("string"),
    "query": Value("string"),
    "task_group": Value("string"),
}
TRAJECTORY_FEATURES = TASK_FEATURES | {
    "messages": List(Json()),
    "tools": List(Json()),
    "outcome": Value("string"),
    "reward": Value("float32"),
}
TREE_FEATURES = {"id": Value("string")} | {
    name: kind for name, kind in TASK_FEATURES.items() if name not in OF_EPISODE
}
TRANSCRIPT_FEATURES = {
    **dict.fromkeys(
        ("model", "interface", "outcome", "detail", "tree", "query", "task_group"), Value("string")
    ),
    **dict.fromkeys(("format_version", "index", "number", "goal"), Value("int64")),
    **dict.fromkeys(("prompt_tokens", "reply_tokens", "canonical_replies"), Value("int64")),
    **dict.fromkeys(("cached_tokens", "reasoning_tokens"), Value("int64")),
    **dict.fromkeys(("actions", "nodes", "observations", "calls"), List(Value("int64"))),
    **dict.fromkeys(("errors", "replies", "texts", "served_by"), List(Value("string"))),
}
