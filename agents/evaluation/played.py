from agents.evaluation.transcripts import StoredEpisode as Played  # noqa: F401  SHIM
