from agents.circuits.analysis import PatchingAnalysis as Study  # noqa: F401  SHIM
