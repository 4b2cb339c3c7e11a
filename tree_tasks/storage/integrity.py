from tree_tasks.storage.files import damage  # noqa: F401  SHIM
