"""The `train` command around the trainer: settings, the run folder, and the end of a run."""
