from agents.circuits.verdict import holds  # noqa: F401  SHIM
