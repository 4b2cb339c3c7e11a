from agents.evaluation.run import main as main  # noqa: F401  SHIM
