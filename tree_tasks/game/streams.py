from tree_tasks.game.tasks import Stream as Stream  # noqa: F401  SHIM
