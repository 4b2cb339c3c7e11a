from training.pretrain.recall import base_model as base_model  # noqa: F401  SHIM
