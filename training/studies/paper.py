from training.studies.job import theorem_shares as theorem  # noqa: F401  SHIM
