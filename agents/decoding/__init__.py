"""Running a model on transcripts that grow, with as little work as gives the same result."""
