from tree_tasks.sources.records import split_of_goal as split_of_goal  # noqa: F401  SHIM
