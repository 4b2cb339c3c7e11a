from tree_tasks.storage.migrations import looks_like_part_of_run  # noqa: F401  SHIM
