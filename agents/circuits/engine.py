from agents.circuits.heads import intervening  # noqa: F401  SHIM
