from agents.families.constructed import GPTNeoConfig as GPTNeoConfig  # noqa: F401  SHIM
