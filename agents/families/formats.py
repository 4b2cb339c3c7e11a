from agents.families.loading import format_of as format_of  # noqa: F401  SHIM
