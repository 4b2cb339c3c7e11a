from agents.circuits.figures import heads_by_interface  # noqa: F401  SHIM
