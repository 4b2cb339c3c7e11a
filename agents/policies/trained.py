from agents.policies import TrainablePolicy as TrainedPolicy  # noqa: F401  SHIM
