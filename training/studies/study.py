from training.studies import STUDY_RECIPES  # noqa: F401  SHIM
