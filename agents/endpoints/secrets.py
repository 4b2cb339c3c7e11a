from agents.options import without_secrets as without_secrets  # noqa: F401  SHIM
