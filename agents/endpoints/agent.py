from agents.endpoints import EndpointAgent as EndpointAgent  # noqa: F401  SHIM
