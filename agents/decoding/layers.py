from agents.decoding.passes import blocks_of as blocks_of  # noqa: F401  SHIM
from agents.decoding.passes import modules_after_blocks as modules_after_blocks  # noqa: F401  SHIM
